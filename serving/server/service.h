// What the server does, whichever transport asks. Any thread may call it.
#pragma once

#include <atomic>
#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "serving/server/call.h"
#include "serving/server/repository/repository.h"

namespace reckv::serving {

class Service;

// A model with tensors of its own, whose work the served models do.
struct Alias {
  ModelInfo info;
  // A step of a call whose request has passed CheckTensorNames.
  std::function<Status(const Service& service, Call& call)> run;
  bool needs_model = true;  // If not, it is ready even while the default model does not load.
};

class Service {
 public:
  Service(Repository& repository, std::vector<Alias> aliases, const CallLimits& limits = {})
      : repository_(repository),
        aliases_(std::move(aliases)),
        context_{limits.max_body_bytes, MemoryBudget(limits.memory_bytes),
                 SlowLog(limits.slow_ms)} {}

  // Calls are refused before the first and after the second, which waits for those under way.
  void StartAdmitting() { phase_ = Phase::kServing; }
  void Drain();
  // Between those two, this makes the server not ready while it still takes calls.
  void BeginLeaving() { phase_ = Phase::kLeaving; }
  bool is_leaving() const { return phase_ >= Phase::kLeaving; }

  // Fails if a device has hung.
  Status CheckLive() const;
  // Why calls would fail now, if they would.
  Status CheckReady() const;
  // Without a `version` it lists all that are served, and describes the newest.
  std::variant<ModelMetadata, Error> Describe(const std::string& name,
                                              const std::string& version) const;
  std::vector<IndexEntry> Index(bool only_ready) const;
  // Without a `version` it covers each version that answers calls, and without a `name` every model
  // and alias. An alias has one entry, whichever models have answered its calls.
  std::variant<std::vector<ModelStatistics>, Error> Statistics(const std::string& name,
                                                               const std::string& version) const;
  // For an alias: what answers for the model of that `name`, or without one for the default model.
  std::variant<SharedLineup, Error> FindForAlias(const std::optional<std::string>& name,
                                                 const std::string& version) const;
  const Options& options() const { return repository_.options(); }

  // Ends `exchange` once, on any thread, and perhaps before it returns. If it throws, it has not
  // started the call. `memory` is of this service's budget.
  CallHandle Infer(std::unique_ptr<Exchange> exchange, Reservation memory);

  size_t max_body_bytes() const { return context_.max_body_bytes; }
  MemoryBudget& budget() { return context_.budget; }
  ServerMetrics& metrics() { return context_.metrics; }
  std::string PrometheusText();

 private:
  enum class Phase : uint8_t { kLoading, kServing, kLeaving, kDraining };

  struct Target {
    SharedLineup lineup;  // An alias has the default model's, or none.
    const Alias* alias = nullptr;
  };

  Status CheckPhase() const;
  const Alias* FindAlias(const std::string& name) const;
  std::variant<SharedLineup, Error> Find(const std::string& name, const std::string& version) const;
  // Those of every model, with the old versions of any rollout.
  std::vector<ModelLease> AllVersions() const;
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
