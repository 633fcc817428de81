#include "serving/server/service.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "base/quote.h"
#include "base/status.h"
#include "serving/server/hstu_tensors.h"

namespace reckv::serving {
namespace {

constexpr double kHungSeconds = 120;

// Takes out the parameters that are Triton's own. Of those, only `timeout` means anything here.
Status TakeTritonParameters(InferRequest& request) {
  for (const auto& [name, text] : request.parameters) {
    if (name != "timeout") continue;
    uint64_t us = 0;
    if (!absl::SimpleAtoi(text, &us))
      return InvalidArgument("timeout is %s; give a number of microseconds", Quote(text));
    if (us == 0) continue;
    request.deadline = std::min(request.deadline, std::chrono::steady_clock::now() +
                                                      FromSeconds(1e-6 * static_cast<double>(us)));
  }
  std::erase_if(request.parameters, [](const Parameter& parameter) {
    const std::string& name = parameter.name;
    return name == "timeout" || name == "priority" || name == "binary_data_output" ||
           name.starts_with("sequence_") || name.starts_with("triton_");
  });
  return {};
}

}  // namespace

void Service::StartAdmitting() {
  const MutexLock lock(mutex_);
  phase_ = Phase::kServing;
}

void Service::Drain() {
  const MutexLock lock(mutex_);
  phase_ = Phase::kDraining;
  while (calls_ > 0) call_ended_.Wait(mutex_);
}

Status Service::CheckPhase() const {
  const MutexLock lock(mutex_);
  if (phase_ == Phase::kServing) return {};
  return phase_ == Phase::kLoading
             ? Unavailable("the server is loading; try again when it is ready")
             : Unavailable("the server is shutting down; try another one");
}

Status Service::CheckLive() const {
  for (const ModelLease& model : repository_.All()) {
    if (model->engine.Stats().overrun_seconds >= kHungSeconds)
      return Unavailable("a device has hung; restart the server");
  }
  return {};
}

Status Service::CheckReady() const {
  RECKV_RETURN_IF_ERROR(CheckPhase());
  // A server that has no default model is ready for the calls that name one.
  if (Status found = repository_.FindDefault().status(); found.code() == StatusCode::kUnavailable)
    return found;
  for (const ModelLease& served : repository_.All())
    RECKV_RETURN_IF_ERROR(served->model->CheckHealth());
  return CheckLive();
}

Result<ModelLease> Service::ModelOf(const Alias& alias) const {
  Result<ModelLease> model = repository_.FindDefault();
  if (model.ok() || !alias.any_model_will_do) return model;
  const std::vector<ModelLease> all = repository_.All();
  return all.empty() ? model : all.front();
}

std::variant<Service::Target, Error> Service::Find(const std::string& name,
                                                   const std::string& version) const {
  const auto alias =
      std::ranges::find(aliases_, name, [](const Alias& one) { return one.info.name; });
  Target target = {.alias = alias == aliases_.end() ? nullptr : &*alias};
  const Result<ModelLease> model =
      target.alias != nullptr ? ModelOf(*target.alias) : repository_.Find(name);
  if (model.ok()) target.model = *model;
  if (!target.model) {
    for (const Status& status : {CheckPhase(), model.status()}) {
      if (!status.ok()) return Error::Of(status);
    }
    const auto name_of = [](std::string* out, const ModelInfo& info) { *out += info.name; };
    return Error{Fault::kNotFound,
                 absl::StrFormat("the model %s is not served; use one of %s", Quote(name),
                                 absl::StrJoin(List(), ", ", name_of))};
  }
  // An alias itself has only ever had version 1.
  const std::string& served = target.model->info.version;
  if (version.empty() || version == served || (target.alias != nullptr && version == "1"))
    return target;
  return Error{Fault::kNotFound,
               absl::StrFormat("version %s of %s is not served; use %s, or name none",
                               Quote(version), name, served)};
}

std::variant<ModelInfo, Error> Service::Describe(const std::string& name,
                                                 const std::string& version) const {
  const std::variant<Target, Error> found = Find(name, version);
  if (const Error* const error = std::get_if<Error>(&found)) return *error;
  const auto& [served, alias] = std::get<Target>(found);
  for (const Status& status : {CheckPhase(), served->model->CheckHealth()}) {
    if (!status.ok()) return Error::Of(status);
  }
  ModelInfo info = alias != nullptr ? alias->info : served->info;
  info.version = served->info.version;
  return info;
}

std::vector<ModelInfo> Service::List() const {
  std::vector<ModelInfo> models;
  for (const ModelLease& model : repository_.All()) models.push_back(model->info);
  for (const Alias& alias : aliases_) {
    if (const Result<ModelLease> model = ModelOf(alias); model.ok())
      models.emplace_back(alias.info).version = (*model)->info.version;
  }
  return models;
}

Cancel Service::Infer(const std::string& name, const std::string& version,
                      Result<InferRequest> request, Reply reply) {
  const std::variant<Target, Error> found = Find(name, version);
  if (const Error* const error = std::get_if<Error>(&found)) {
    reply(*error);
    return {};
  }
  {
    const MutexLock lock(mutex_);
    ++calls_;
  }
  const auto reply_and_end = [this, reply = std::move(reply)](auto outcome) {
    reply(std::move(outcome));
    const MutexLock lock(mutex_);
    if (--calls_ == 0) call_ended_.NotifyAll();
  };
  Status status = CheckPhase();
  if (status.ok()) status = request.ok() ? TakeTritonParameters(*request) : request.status();

  const auto& target = std::get<Target>(found);
  const ModelInfo& served = target.model->info;
  const auto call = std::make_shared<Call>(
      InferResponse{name, served.version, request.ok() ? request->id : ""}, served.name,
      request.ok() ? request->deadline : kNoDeadline, reply_and_end, metrics_);
  if (status.ok()) status = Start(target, *request, *call);
  if (!status.ok()) call->Fail(status);
  return [weak = std::weak_ptr(call)] {
    if (const std::shared_ptr<Call> open = weak.lock()) open->Cancel();
  };
}

Status Service::Start(const Target& target, const InferRequest& request, Call& call) const {
  ServedModel& served = *target.model;
  RECKV_RETURN_IF_ERROR(CheckTensorNames(request, target.alias ? target.alias->info : served.info));
  if (target.alias != nullptr) return target.alias->run(request, served, call);
  return RankTensors(request, repository_.options().max_queued_requests, served, call);
}

std::string Service::PrometheusText() {
  return repository_.caches().PrometheusText() +
         metrics_.PrometheusText(repository_.All(), repository_.load_failures());
}

}  // namespace reckv::serving
