// All of the server behind its sockets: routes, JSON, messages, tensors, the engine and policies.
#include <future>

#include "absl/strings/str_split.h"
#include "cli/serve/json_models.h"
#include "serving/server/grpc/methods.h"
#include "serving/server/http/routes.h"
#include "tests/fuzz/fuzzers.h"
#include "tests/support/status.h"

namespace reckv {
namespace {

serving::Service& TheService() {
  struct Server {
    Server() {
      Must(
          repository.Open([](const Status& missing, Duration) -> Result<bool> { return missing; }));
      service.StartAdmitting();
    }

    serving::Repository repository{
        {.model_dir = RECKV_TEST_DATA_DIR "/models/format-2",
         .model_name = "m",
         .options = {.device = "cpu", .threads = 1, .gpu_cache_gb = 0.001, .cpu_cache_gb = 0.001}}};
    tools::JsonModels json_models{repository};
    serving::Service service{repository, json_models.Aliases(), {.max_body_bytes = kMiB}};
  };
  static Server server;
  return server.service;
}

std::string IdBytes(const std::vector<int64_t>& ids) {
  serving::Tensor tensor;
  for (const int64_t id : ids) tensor.AppendInteger(id);
  return tensor.bytes;
}

// A line each for the target, Inference-Header-Content-Length and Content-Encoding; then the body.
std::string HttpSeed() {
  const std::string json = R"({"id": "a", "parameters": {"retrieve": 2, "timeout": 0}, "inputs": [
      {"name": "USER_IDS", "datatype": "INT64", "shape": [1], "data": [7]},
      {"name": "TIMESTAMPS", "datatype": "INT32", "shape": [1, 2], "data": [[1, 50]]},
      {"name": "TOKEN_LENGTHS", "datatype": "INT64", "shape": [2], "data": [2, 2]},
      {"name": "TOKENS", "datatype": "INT64", "shape": [4], "parameters": {"binary_data_size": 32}}],
      "outputs": [{"name": "RANKED_ITEMS", "parameters": {"binary_data": true}}, {"name": "USER_VECTOR"}]})";
  return "/v2/models/m/versions/1/infer\n" + std::to_string(json.size()) + "\n\n" + json +
         IdBytes({10, 11, 0, 2});
}

bool PostHttp(std::string_view input) {
  std::vector<std::string> parts = absl::StrSplit(std::string(input), absl::MaxSplits('\n', 3));
  parts.resize(4);
  const auto status = std::make_shared<std::promise<int>>();
  serving::Upload body = {serving::Reservation(TheService().budget())};
  Must(body.Append(parts[3]));
  RouteHttp(
      TheService(), {"POST", parts[0], std::move(body), parts[1], parts[2]},
      [status](const serving::HttpResponse& response) { status->set_value(response.status); });
  return status->get_future().get() == 200;
}

// A line for the method, and then its message: `rank`, with one input in raw_input_contents.
std::string GrpcSeed() {
  const auto field = [](int number, const std::string& bytes) {
    return std::string{static_cast<char>(number << 3 | 2), static_cast<char>(bytes.size())} + bytes;
  };
  serving::Tensor lines;
  lines.AppendString(
      R"({"user": 7, "items": [1], "actions": [0], "timestamps": [5], "retrieve": 2})");
  return "ModelInfer\n" + field(1, "rank") +
         field(5, field(1, "request") + field(2, "BYTES") + field(3, "\1\1")) +
         field(7, lines.bytes);
}

bool CallGrpc(std::string_view input) {
  const std::pair<std::string, std::string> parts =
      absl::StrSplit(std::string(input), absl::MaxSplits('\n', 1));
  // A letter stands for a long path, which a fuzzer would seldom find.
  const std::string method = parts.first == "h" ? "/grpc.health.v1.Health/Check"
                             : parts.first == "r"
                                 ? "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"
                                 : "/inference.GRPCInferenceService/" + parts.first;
  if (!serving::IsGrpcMethod(method)) return false;
  const auto accepted = std::make_shared<std::promise<bool>>();
  CallGrpcMethod(TheService(), method, {parts.second.size(), [&] { return parts.second; }},
                 kNoDeadline, [accepted](const auto& outcome, const serving::Reservation&) {
                   accepted->set_value(outcome.index() == 0);
                 });
  return accepted->get_future().get();
}

std::string PolicySeed() {
  return R"(name: "m"  # A comment.
input [{ name: "x", dims: [-1], reshape { shape: [] } }]
version_policy: { specific { versions: [1, 3] } })";
}

bool ReadPolicy(std::string_view input) { return serving::ParseVersionPolicy(input).ok(); }

}  // namespace

const Fuzzer kHttpFuzzer = {"http", HttpSeed, PostHttp};
const Fuzzer kGrpcFuzzer = {"grpc", GrpcSeed, CallGrpc};
const Fuzzer kPolicyFuzzer = {"policy", PolicySeed, ReadPolicy};

}  // namespace reckv
