// What the server does, whichever transport asks. Any thread may call it.
#pragma once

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
  // `request` has passed CheckTensorNames. Unless it fails, it ends the call, now or later.
  std::function<Status(const InferRequest& request, ServedModel& model, Call& call)> run;
  bool any_model_will_do = false;  // If no default model is served.
};

class Service {
 public:
  Service(Repository& repository, std::vector<Alias> aliases)
      : repository_(repository), aliases_(std::move(aliases)) {}

  // Calls are refused before the first and after the second, which waits for those under way.
  void StartAdmitting();
  void Drain();

  // Fails if a device has hung.
  Status CheckLive() const;
  // Why calls would fail now, if they would.
  Status CheckReady() const;
  // An empty `version` is the one that is served.
  std::variant<ModelInfo, Error> Describe(const std::string& name,
                                          const std::string& version) const;
  std::vector<ModelInfo> List() const;

  // A `request` that could not be read is counted against its model.
  Cancel Infer(const std::string& name, const std::string& version, Result<InferRequest> request,
               Reply reply);

  ServerMetrics& metrics() { return metrics_; }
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
  Status Start(const Target& target, const InferRequest& request, Call& call) const;

  Repository& repository_;
  const std::vector<Alias> aliases_;
  ServerMetrics metrics_;

  mutable Mutex mutex_;
  CondVar call_ended_;
  Phase phase_ ABSL_GUARDED_BY(mutex_) = Phase::kLoading;
  size_t calls_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace reckv::serving
