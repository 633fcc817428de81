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
// An alias itself has only ever had this one.
constexpr const char* kAliasVersion = "1";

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

// Oldest first.
std::vector<std::string> VersionNames(const Lineup& lineup) {
  std::vector<std::string> names;
  for (const ModelLease& served : lineup.served())
    names.insert(names.begin(), served->info.version);
  return names;
}

// A call that names a version is answered by that one alone.
std::variant<SharedLineup, Error> NarrowTo(const std::string& version, SharedLineup lineup) {
  if (version.empty()) return lineup;
  for (const ModelLease& served : lineup->served()) {
    if (served->info.version == version) return std::make_shared<const Lineup>(std::vector{served});
  }
  return Error{Fault::kNotFound,
               Formatted("version %s of %s is not served; use %s, or name none", Quote(version),
                         lineup->newest().info.name, absl::StrJoin(VersionNames(*lineup), ", "))};
}

}  // namespace

void Service::Drain() {
  phase_ = Phase::kDraining;
  context_.open.AwaitNone();
}

Status Service::CheckPhase() const {
  const Phase phase = phase_;
  if (phase == Phase::kServing || phase == Phase::kLeaving) return {};
  return phase == Phase::kLoading ? Unavailable("the server is loading; try again when it is ready")
                                  : Unavailable("the server is shutting down; try another one");
}

Status Service::CheckLive() const {
  for (const ModelLease& model : AllVersions()) {
    if (model->engine.Stats().overrun_seconds >= kHungSeconds)
      return Unavailable("a device has hung; restart the server");
  }
  return {};
}

Status Service::CheckReady() const {
  RECKV_RETURN_IF_ERROR(CheckPhase());
  if (is_leaving()) return Unavailable("the server is about to stop; send calls to another one");
  // A server that has no default model is ready for the calls that name one.
  if (Status found = repository_.FindDefault().status(); found.code() == StatusCode::kUnavailable)
    return found;
  for (const auto& [name, lineup] : repository_.served().All()) {
    for (const ModelLease& served : lineup->served())
      RECKV_RETURN_IF_ERROR(served->model->CheckHealth());
  }
  return CheckLive();
}

std::vector<ModelLease> Service::AllVersions() const {
  std::vector<ModelLease> versions;
  for (const auto& [name, lineup] : repository_.served().All())
    std::ranges::move(lineup->All(), std::back_inserter(versions));
  return versions;
}

const Alias* Service::FindAlias(const std::string& name) const {
  const auto alias =
      std::ranges::find(aliases_, name, [](const Alias& one) { return one.info.name; });
  return alias == aliases_.end() ? nullptr : &*alias;
}

std::variant<SharedLineup, Error> Service::Find(const std::string& name,
                                                const std::string& version) const {
  if (SharedLineup lineup = repository_.served().Find(name))
    return NarrowTo(version, std::move(lineup));
  if (const Status phase = CheckPhase(); !phase.ok()) return Error::Of(phase);
  return Error{Fault::kNotFound,
               Formatted("the model %s is not served; use one of %s, or see the repository's index",
                         Quote(name), absl::StrJoin(repository_.served().Names(), ", "))};
}

std::variant<SharedLineup, Error> Service::FindForAlias(const std::optional<std::string>& name,
                                                        const std::string& version) const {
  std::variant<SharedLineup, Error> any = Error();
  if (name) {
    any = Find(*name, "");
  } else {
    const Result<SharedLineup> found = repository_.FindDefault();
    if (!found.ok()) return Error::Of(found.status());
    any = *found;
  }
  if (std::holds_alternative<Error>(any)) return any;
  std::variant<SharedLineup, Error> named = NarrowTo(version, std::get<SharedLineup>(any));
  return std::holds_alternative<Error>(named) && version == kAliasVersion ? any : named;
}

std::variant<ModelMetadata, Error> Service::Describe(const std::string& name,
                                                     const std::string& version) const {
  if (const Status phase = CheckPhase(); !phase.ok()) return Error::Of(phase);
  const Alias* const alias = FindAlias(name);
  const std::variant<SharedLineup, Error> found =
      alias != nullptr ? FindForAlias(std::nullopt, version) : Find(name, version);
  if (const Error* const error = std::get_if<Error>(&found)) {
    // A server that has no default model is ready for the requests that name one.
    const bool is_usable = alias != nullptr && (version.empty() || version == kAliasVersion) &&
                           (error->fault == Fault::kBadRequest || !alias->needs_model);
    if (!is_usable) return *error;
    return ModelMetadata{alias->info, {kAliasVersion}};
  }
  const Lineup& lineup = *std::get<SharedLineup>(found);
  if (const Status health = lineup.newest().model->CheckHealth(); !health.ok())
    return Error::Of(health);
  return ModelMetadata{alias != nullptr ? alias->info : lineup.newest().info, VersionNames(lineup)};
}

std::vector<IndexEntry> Service::Index(bool only_ready) const {
  std::vector<IndexEntry> index = repository_.Index();
  for (const Alias& alias : aliases_) {
    const std::variant<ModelMetadata, Error> found = Describe(alias.info.name, "");
    if (const Error* const error = std::get_if<Error>(&found)) {
      index.push_back({alias.info.name, "", ModelState::kUnavailable, error->message});
    } else {
      index.push_back({alias.info.name, std::get<ModelMetadata>(found).versions.back()});
    }
  }
  if (only_ready)
    std::erase_if(index, [](const IndexEntry& entry) { return entry.state != ModelState::kReady; });
  return index;
}

std::variant<std::vector<ModelStatistics>, Error> Service::Statistics(
    const std::string& name, const std::string& version) const {
  const ServerMetrics& metrics = context_.metrics;
  if (FindAlias(name) != nullptr) {
    if (version.empty() || version == kAliasVersion)
      return std::vector{metrics.AliasStatistics(name, kAliasVersion)};
    const std::variant<SharedLineup, Error> found = FindForAlias(std::nullopt, version);
    if (const Error* const error = std::get_if<Error>(&found)) return *error;
    return std::vector{metrics.AliasStatistics(name, version)};
  }
  std::vector<ModelStatistics> all;
  const auto add = [&](const std::vector<ModelLease>& versions) {
    for (const ModelLease& served : versions)
      all.push_back(metrics.Statistics(served->info.name, served->info.version));
  };
  if (name.empty()) {
    add(AllVersions());
    for (const Alias& alias : aliases_)
      all.push_back(metrics.AliasStatistics(alias.info.name, kAliasVersion));
    return all;
  }
  const std::variant<SharedLineup, Error> found = Find(name, version);
  if (const Error* const error = std::get_if<Error>(&found)) return *error;
  add(std::get<SharedLineup>(found)->All());
  return all;
}

CallHandle Service::Infer(std::unique_ptr<Exchange> exchange, Reservation memory) {
  const auto call = std::make_shared<Call>(context_, std::move(exchange), std::move(memory));
  call->Then(0, [&] { return Admit(*call); });
  return CallHandle(call);
}

std::optional<Service::Target> Service::Locate(Call& call) const {
  const InferRequest& request = call.request();
  const Alias* const alias = FindAlias(request.model);
  if (alias != nullptr) call.SetAlias(alias->info.name);
  std::variant<SharedLineup, Error> found = alias != nullptr
                                                ? FindForAlias(std::nullopt, request.version)
                                                : Find(request.model, request.version);
  if (Error* const error = std::get_if<Error>(&found)) {
    if (alias != nullptr) return Target{nullptr, alias};  // Its requests may name other models.
    call.Fail(std::move(*error));
    return std::nullopt;
  }
  call.SetModels(std::get<SharedLineup>(found)->served().first(1));
  return Target{std::get<SharedLineup>(std::move(found)), alias};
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
  if (target->alias == nullptr) return RunTensors(*target->lineup, call);
  RECKV_RETURN_IF_ERROR(CheckTensorNames(call.request(), target->alias->info));
  return target->alias->run(*this, call);
}

std::string Service::PrometheusText() {
  return repository_.caches().PrometheusText() +
         metrics().PrometheusText(AllVersions(), repository_.load_failures(), budget());
}

}  // namespace reckv::serving
