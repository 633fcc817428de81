// What the server does, whichever transport asks. Any thread may call it.
#pragma once

#include <atomic>
#include <functional>
#include <string>
#include <variant>
#include <vector>

#include "serving/server/call.h"
#include "serving/server/repository.h"

namespace reckv::serving {

// A model with tensors of its own, whose work the default model does.
struct Alias {
  ModelInfo info;
  // A step of a call whose request has passed CheckTensorNames.
  std::function<Status(const ModelLease& model, Call& call)> run;
  bool any_model_will_do = false;  // If no default model is served.
};

class Service {
 public:
  Service(Repository& repository, std::vector<Alias> aliases, const CallLimits& limits = {})
      : repository_(repository),
        aliases_(std::move(aliases)),
        context_{limits.max_body_bytes, MemoryBudget(limits.memory_bytes)} {}

  // Calls are refused before the first and after the second, which waits for those under way.
  void StartAdmitting() { phase_ = Phase::kServing; }
  void Drain();

  // Fails if a device has hung.
  Status CheckLive() const;
  // Why calls would fail now, if they would.
  Status CheckReady() const;
  // An empty `version` is the one that is served.
  std::variant<ModelInfo, Error> Describe(const std::string& name,
                                          const std::string& version) const;
  std::vector<ModelInfo> List() const;

  // Ends `exchange` once, on any thread, and perhaps before it returns. If it throws, it has not
  // started the call. `memory` is of this service's budget.
  CallHandle Infer(std::unique_ptr<Exchange> exchange, Reservation memory);

  size_t max_body_bytes() const { return context_.max_body_bytes; }
  MemoryBudget& budget() { return context_.budget; }
  ServerMetrics& metrics() { return context_.metrics; }
  std::string PrometheusText();

 private:
  enum class Phase : uint8_t { kLoading, kServing, kDraining };

  struct Target {
    ModelLease model;
    const Alias* alias = nullptr;
  };

  Status CheckPhase() const;
  Result<ModelLease> ModelOf(const Alias& alias) const;
  std::variant<Target, Error> Find(const std::string& name, const std::string& version) const;
  // Finds the call's model, or else fails the call.
  std::optional<Target> Locate(Call& call) const;
  // The steps of a call before and after its body is read.
  Status Admit(Call& call) const;
  Status Start(Call& call, const Status& decoded) const;

  Repository& repository_;
  const std::vector<Alias> aliases_;
  std::atomic<Phase> phase_ = Phase::kLoading;
  CallContext context_;
};

}  // namespace reckv::serving
