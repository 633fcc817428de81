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
Status TakeTritonParameters(InferRequest& request, Time arrived) {
  for (const auto& [name, text] : request.parameters) {
    if (name != "timeout") continue;
    uint64_t us = 0;
    if (!absl::SimpleAtoi(text, &us))
      return InvalidArgument("timeout is %s; give a number of microseconds", Quote(text));
    if (us == 0) continue;
    request.deadline =
        std::min(request.deadline, arrived + FromSeconds(1e-6 * static_cast<double>(us)));
  }
  std::erase_if(request.parameters, [](const Parameter& parameter) {
    const std::string& name = parameter.name;
    return name == "timeout" || name == "priority" || name == "binary_data_output" ||
           name.starts_with("sequence_") || name.starts_with("triton_");
  });
  return {};
}

}  // namespace

void Service::Drain() {
  phase_ = Phase::kDraining;
  context_.open.AwaitNone();
}

Status Service::CheckPhase() const {
  const Phase phase = phase_;
  if (phase == Phase::kServing) return {};
  return phase == Phase::kLoading ? Unavailable("the server is loading; try again when it is ready")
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
    return Error{Fault::kNotFound, Formatted("the model %s is not served; use one of %s",
                                             Quote(name), absl::StrJoin(List(), ", ", name_of))};
  }
  // An alias itself has only ever had version 1.
  const std::string& served = target.model->info.version;
  if (version.empty() || version == served || (target.alias != nullptr && version == "1"))
    return target;
  return Error{Fault::kNotFound, Formatted("version %s of %s is not served; use %s, or name none",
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

CallHandle Service::Infer(std::unique_ptr<Exchange> exchange, Reservation memory) {
  const auto call = std::make_shared<Call>(context_, std::move(exchange), std::move(memory));
  call->Then(0, [&] { return Admit(*call); });
  return CallHandle(call);
}

std::optional<Service::Target> Service::Locate(Call& call) const {
  std::variant<Target, Error> found = Find(call.request().model, call.request().version);
  if (Error* const error = std::get_if<Error>(&found)) {
    call.Fail(std::move(*error));
    return std::nullopt;
  }
  call.SetModel(std::get<Target>(found).model->info);
  return std::get<Target>(std::move(found));
}

Status Service::Admit(Call& call) const {
  const Status phase = CheckPhase();
  if (!phase.ok()) call.Peek();
  // Where the model is named outside the body, a body that cannot be read is counted against it.
  if (!call.request().model.empty() && !Locate(call)) return {};
  RECKV_RETURN_IF_ERROR(phase);
  call.Read([this](Call& read, const Status& decoded) { return Start(read, decoded); });
  return {};
}

Status Service::Start(Call& call, const Status& decoded) const {
  if (!decoded.ok() && call.request().model.empty()) return decoded;
  const std::optional<Target> target = Locate(call);
  if (!target) return {};
  RECKV_RETURN_IF_ERROR(decoded);
  RECKV_RETURN_IF_ERROR(TakeTritonParameters(call.request(), call.arrived()));
  const auto& [served, alias] = *target;
  RECKV_RETURN_IF_ERROR(CheckTensorNames(call.request(), alias ? alias->info : served->info));
  return alias != nullptr ? alias->run(served, call) : RankTensors(served, call);
}

std::string Service::PrometheusText() {
  return repository_.caches().PrometheusText() +
         metrics().PrometheusText(repository_.All(), repository_.load_failures(), budget());
}

}  // namespace reckv::serving
