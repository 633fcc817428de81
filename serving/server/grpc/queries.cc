#include "serving/server/grpc/queries.h"

#include <algorithm>
#include <array>
#include <optional>

#include "base/quote.h"
#include "serving/server/grpc/schema.h"
#include "serving/server/inflate.h"
#include "serving/server/metadata.h"
#include "wire.pb.h"

namespace reckv::serving {
namespace {

std::string VerdictJson(const char* key, bool yes) {
  return Formatted(R"({"%s":%s})", key, yes ? "true" : "false");
}

// Makes a query of a function that takes a name and a version.
template <JsonOrError (*kAnswer)(const Service&, const std::string&, const std::string&)>
JsonOrError ByName(Service& service, const std::string& message) {
  wire::ModelName model;
  if (model.ParseFromString(message)) return kAnswer(service, model.name(), model.version());
  return Error{Fault::kBadRequest, "the message is not this method's request; send a name in one"};
}

JsonOrError ModelReady(const Service& service, const std::string& name,
                       const std::string& version) {
  return VerdictJson("ready", !FindWhyNotReady(service, name, version));
}

JsonOrError ModelConfig(const Service& service, const std::string& name,
                        const std::string& version) {
  JsonOrError config = ConfigJson(service, name, version);
  if (auto* const json = std::get_if<std::string>(&config)) *json = R"({"config":)" + *json + '}';
  return config;
}

JsonOrError ListRepository(Service& service, const std::string& message) {
  wire::IndexRequest request;
  if (request.ParseFromString(message))
    return R"({"models":)" + IndexJson(service.Index(request.ready())) + '}';
  return Error{Fault::kBadRequest, "the message is no RepositoryIndexRequest; send one"};
}

std::string HealthJson(bool serving) {
  return serving ? R"({"status":"SERVING"})" : R"({"status":"NOT_SERVING"})";
}

// Kubernetes' manual suggests the names "liveness" and "readiness".
JsonOrError CheckHealth(const Service& service, const std::string& name,
                        const std::string& /*version*/) {
  if (name == "liveness") return HealthJson(service.CheckLive().ok());
  if (name.empty() || name == "readiness" || name == "inference.GRPCInferenceService")
    return HealthJson(service.CheckReady().ok());
  const std::optional<Error> unready = FindWhyNotReady(service, name, "");
  if (!unready || unready->fault != Fault::kNotFound) return HealthJson(!unready);
  return Error{Fault::kNotFound,
               "the service is " + Quote(name) +
                   "; give none, liveness, or the name of a model that is served"};
}

// A watch goes on while its model is not there yet.
JsonOrError WatchHealth(const Service& service, const std::string& name,
                        const std::string& version) {
  JsonOrError health = CheckHealth(service, name, version);
  if (std::holds_alternative<Error>(health)) health = R"({"status":"SERVICE_UNKNOWN"})";
  return health;
}

JsonOrError Reflect(Service& /*service*/, const std::string& message) {
  return ReflectionJson(message);
}

Result<std::string> Unpack(const GrpcMessage& message, bool& too_large) {
  constexpr size_t kMaxBytes = 32 * kKiB;
  if (message.bytes <= kMaxBytes) {
    std::string bytes = message.take();
    if (!IsPackedMessage(bytes)) return bytes;
    RECKV_ASSIGN_OR_RETURN(std::optional<std::string> plain, Inflate(bytes, kMaxBytes));
    if (plain) return *std::move(plain);
  }
  too_large = true;
  return InvalidArgument("the message is over 32 KiB; send at most a name and a version");
}

}  // namespace

const GrpcQuery* GrpcQuery::Find(std::string_view path) {
  static constexpr auto kQueries = std::to_array<GrpcQuery>({
      {"/inference.GRPCInferenceService/ServerLive",
       [](Service& service, const std::string&) -> JsonOrError {
         return VerdictJson("live", service.CheckLive().ok());
       },
       Use::kProbe},
      {"/inference.GRPCInferenceService/ServerReady",
       [](Service& service, const std::string&) -> JsonOrError {
         return VerdictJson("ready", service.CheckReady().ok());
       },
       Use::kProbe},
      {"/inference.GRPCInferenceService/ServerMetadata",
       [](Service&, const std::string&) -> JsonOrError { return ServerJson(); }},
      {"/inference.GRPCInferenceService/ModelReady", ByName<ModelReady>},
      {"/inference.GRPCInferenceService/ModelMetadata", ByName<MetadataJson>},
      {"/inference.GRPCInferenceService/ModelConfig", ByName<ModelConfig>},
      {"/inference.GRPCInferenceService/ModelStatistics", ByName<StatisticsJson>},
      {"/inference.GRPCInferenceService/RepositoryIndex", ListRepository},
      {"/grpc.health.v1.Health/Check", ByName<CheckHealth>, Use::kProbe},
      // A client's balancer watches each connection, and should avoid one that takes only probes.
      {kHealthWatch, ByName<WatchHealth>},
      {"/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", Reflect, Use::kStream},
      {"/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", Reflect, Use::kStream},
  });
  const auto* const found = std::ranges::find(kQueries, path, &GrpcQuery::path);
  return found == kQueries.end() ? nullptr : found;
}

std::variant<std::string, Error> GrpcQuery::Ask(Service& service,
                                                const GrpcMessage& message) const {
  bool too_large = false;
  const Result<std::string> request = Unpack(message, too_large);
  if (!request.ok()) return Error::Of(request.status(), too_large);
  JsonOrError json = answer(service, *request);
  if (std::holds_alternative<Error>(json)) return json;
  Result<std::string> response = ResponseFromJson(path, std::get<std::string>(json));
  if (!response.ok()) return Error::Of(response.status());
  return *std::move(response);
}

}  // namespace reckv::serving
