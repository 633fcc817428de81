#include "serving/server/metadata.h"

#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/format.h"
#include "serving/server/transport.h"

namespace reckv::serving {
namespace {

void AppendMetadata(std::string* json, const TensorInfo& tensor) {
  *json += Formatted(R"({"datatype":"%s","name":"%s","shape":[%s]})", tensor.datatype, tensor.name,
                     absl::StrJoin(tensor.shape, ","));
}

void AppendConfig(std::string* json, const TensorInfo& tensor) {
  *json += Formatted(R"({"data_type":"TYPE_%s","dims":[%s],"name":"%s"%s})",
                     tensor.datatype == "BYTES" ? "STRING" : tensor.datatype,
                     absl::StrJoin(tensor.shape, ","), tensor.name,
                     tensor.optional ? R"(,"optional":true)" : "");
}

void AppendParameter(std::string* json, const Parameter& parameter) {
  *json += Formatted(R"("%s":{"string_value":"%s"})", parameter.name, parameter.text);
}

std::string DurationJson(const StatisticDuration& duration) {
  return Formatted(R"({"count":%d,"ns":%d})", duration.count, duration.ns);
}

template <typename Statistics>
std::string ComputeMembers(const Statistics& of) {
  return Formatted(R"("compute_input":%s,"compute_infer":%s,"compute_output":%s)",
                   DurationJson(of.compute_input), DurationJson(of.compute_infer),
                   DurationJson(of.compute_output));
}

void AppendBatchStatistics(std::string* json, const InferBatchStatistics& batches) {
  *json += Formatted(R"({"batch_size":%d,%s})", batches.batch_size, ComputeMembers(batches));
}

void AppendStatistics(std::string* json, const ModelStatistics& model) {
  const InferStatistics& calls = model.inference_stats;
  *json += Formatted(
      R"({"name":"%s","version":"%s","last_inference":%d,"inference_count":%d,)"
      R"("execution_count":%d,"inference_stats":{"success":%s,"fail":%s,"queue":%s,%s,)"
      R"("cache_hit":%s,"cache_miss":%s},"batch_stats":[%s]})",
      model.name, model.version, model.last_inference, model.inference_count, model.execution_count,
      DurationJson(calls.success), DurationJson(calls.fail), DurationJson(calls.queue),
      ComputeMembers(calls), DurationJson(calls.cache_hit), DurationJson(calls.cache_miss),
      absl::StrJoin(model.batch_stats, ",", AppendBatchStatistics));
}

}  // namespace

// No tree is built of these, since nlohmann's allocates in its destructor.
std::string JsonString(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::string ServerJson() {
  return Formatted(R"({"extensions":["%s"],"name":"%s","version":"%s"})",
                   absl::StrJoin(kExtensions, R"(",")"), kServerName, RECKV_VERSION);
}

JsonOrError MetadataJson(const Service& service, const std::string& name,
                         const std::string& version) {
  const std::variant<ModelMetadata, Error> found = service.Describe(name, version);
  if (const Error* const error = std::get_if<Error>(&found)) return *error;
  const auto& model = std::get<ModelMetadata>(found);
  return Formatted(
      R"({"inputs":[%s],"name":"%s","outputs":[%s],"platform":"%s","versions":["%s"]})",
      absl::StrJoin(model.inputs, ",", AppendMetadata), model.name,
      absl::StrJoin(model.outputs, ",", AppendMetadata), kServerName,
      absl::StrJoin(model.versions, R"(",")"));
}

JsonOrError ConfigJson(const Service& service, const std::string& name,
                       const std::string& version) {
  const std::variant<ModelMetadata, Error> found = service.Describe(name, version);
  if (const Error* const error = std::get_if<Error>(&found)) return *error;
  const auto& model = std::get<ModelMetadata>(found);
  return Formatted(R"({"input":[%s],"max_batch_size":0,"name":"%s","output":[%s],)"
                   R"("parameters":{%s},"platform":"%s"})",
                   absl::StrJoin(model.inputs, ",", AppendConfig), model.name,
                   absl::StrJoin(model.outputs, ",", AppendConfig),
                   absl::StrJoin(model.parameters, ",", AppendParameter), kServerName);
}

JsonOrError StatisticsJson(const Service& service, const std::string& name,
                           const std::string& version) {
  const auto found = service.Statistics(name, version);
  if (const Error* const error = std::get_if<Error>(&found)) return *error;
  return Formatted(
      R"({"model_stats":[%s]})",
      absl::StrJoin(std::get<std::vector<ModelStatistics>>(found), ",", AppendStatistics));
}

std::string IndexJson(std::span<const IndexEntry> index) {
  const auto append = [](std::string* json, const IndexEntry& entry) {
    absl::StrAppend(json, R"({"name":)", JsonString(entry.name));
    if (!entry.reason.empty()) absl::StrAppend(json, R"(,"reason":)", JsonString(entry.reason));
    absl::StrAppend(json, R"(,"state":")", StateName(entry.state), R"(","version":)",
                    JsonString(entry.version), "}");
  };
  return '[' + absl::StrJoin(index, ",", append) + ']';
}

std::optional<Error> FindWhyNotReady(const Service& service, const std::string& name,
                                     const std::string& version) {
  const std::variant<ModelMetadata, Error> found = service.Describe(name, version);
  if (const Error* const error = std::get_if<Error>(&found)) return *error;
  if (service.is_leaving()) return Error::Of(service.CheckReady());
  return std::nullopt;
}

}  // namespace reckv::serving
