#include "serving/server/http/routes.h"

#include <optional>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/quote.h"
#include "serving/server/http/json.h"
#include "serving/server/metadata.h"

namespace reckv::serving {
namespace {

class HttpExchange final : public Exchange {
 public:
  HttpExchange(Service& service, HttpRequest http, std::function<void(HttpResponse)> respond)
      : service_(service), http_(std::move(http)), respond_(std::move(respond)) {}

  size_t body_bytes() const override { return http_.body.size; }
  std::string TakeBody() override { return http_.body.Join(); }
  bool IsCompressed(std::string_view /*body*/) const override {
    return http_.encoding == "gzip" || http_.encoding == "deflate";
  }

  uint64_t DecodingBytes(std::string_view body) const override {
    return body.size() + kParsedJsonFactor * JsonBytes(body).value_or(0);
  }

  Status Decode(std::string_view body) override {
    if (!IsCompressed(body) && !http_.encoding.empty() && http_.encoding != "identity") {
      return InvalidArgument("Content-Encoding is %s; use gzip, deflate or none",
                             Quote(http_.encoding));
    }
    if (const std::optional<size_t> bytes = JsonBytes(body))
      return ParseInferJson(body.substr(0, *bytes), body.substr(*bytes), request, outputs_);
    return InvalidArgument(
        "Inference-Header-Content-Length is %s; give the length of the JSON, within the body's %d "
        "bytes",
        Quote(http_.json_length), body.size());
  }

  uint64_t EncodingBytes(const InferResponse& answer) const override {
    return MaxInferBytes(answer, outputs_);
  }

  Status Encode(InferResponse answer) override {
    HttpResponse response;
    response.body.reserve(EncodingBytes(answer));
    AppendInferJson(answer, outputs_, response.body);
    const size_t json_bytes = response.body.size();
    for (const Tensor& tensor : answer.outputs) {
      if (!outputs_.Has(tensor.name)) continue;
      response.body += tensor.bytes;
      response.content_type = "application/octet-stream";
      response.json_bytes = json_bytes;
    }
    response_ = std::move(response);
    return {};
  }

  void End(std::optional<Error> error, Reservation memory) noexcept override {
    if (error) response_ = HttpResponse::Of(*error, service_);
    memory.ShrinkTo(response_.body.size());
    response_.memory = std::move(memory);
    respond_(std::move(response_));
  }

 private:
  // Nothing if the header is wrong.
  std::optional<size_t> JsonBytes(std::string_view body) const {
    size_t bytes = body.size();
    if (http_.json_length.empty() ||
        (absl::SimpleAtoi(http_.json_length, &bytes) && bytes <= body.size())) {
      return bytes;
    }
    return std::nullopt;
  }

  Service& service_;
  HttpRequest http_;
  const std::function<void(HttpResponse)> respond_;
  BinaryOutputs outputs_;
  HttpResponse response_;
};

std::string_view PathOf(std::string_view target) { return target.substr(0, target.find('?')); }

// /v2/models/NAME[/versions/VERSION][/ACTION]
struct ModelPath {
  std::string name;
  std::string version;
  std::string action;
};

std::optional<ModelPath> ParseModelPath(const std::string& path) {
  std::vector<std::string> parts = absl::StrSplit(path, absl::MaxSplits('/', 7), absl::SkipEmpty());
  if (parts.size() < 3 || parts[0] != "v2" || parts[1] != "models") return std::nullopt;
  const bool versioned = parts.size() >= 5 && parts[3] == "versions";
  const size_t action = versioned ? 5 : 3;
  if (parts.size() > action + 1) return std::nullopt;
  parts.resize(action + 1);
  return ModelPath{parts[2], versioned ? parts[4] : "", parts[action]};
}

// The protocol answers "no" with a status from 400 to 499. It is no error, and is not counted.
// KServe's client also reads the answer from the body, under `key`.
HttpResponse YesOrNo(const char* key, const std::optional<Error>& no,
                     const std::string& other_members = "") {
  if (!no) return {.body = Formatted(R"({"%s":true%s})", key, other_members)};
  return {no->fault == Fault::kNotFound ? 404 : 400,
          Formatted(R"({"%s":false%s,"error":%s})", key, other_members, JsonString(no->message))};
}

HttpResponse YesOrNo(const char* key, const Status& status) {
  return YesOrNo(key, status.ok() ? std::nullopt : std::optional(Error::Of(status)));
}

HttpResponse ResponseOf(JsonOrError answer, Service& service) {
  if (const Error* const error = std::get_if<Error>(&answer))
    return HttpResponse::Of(*error, service);
  return {.body = std::get<std::string>(std::move(answer))};
}

std::optional<HttpResponse> GetOfModel(Service& service, const ModelPath& path) {
  const auto& [name, version, action] = path;
  if (action.empty()) return ResponseOf(MetadataJson(service, name, version), service);
  if (action == "config") return ResponseOf(ConfigJson(service, name, version), service);
  if (action == "stats") return ResponseOf(StatisticsJson(service, name, version), service);
  if (action != "ready") return std::nullopt;
  return YesOrNo("ready", FindWhyNotReady(service, name, version),
                 R"(,"name":)" + JsonString(name));
}

std::optional<HttpResponse> Get(Service& service, const std::string& path) {
  if (path == "/v2" || path == "/v2/") return HttpResponse{.body = ServerJson()};
  if (path == "/v2/health/live") return YesOrNo("live", service.CheckLive());
  if (path == "/v2/health/ready") return YesOrNo("ready", service.CheckReady());
  if (path == "/metrics")
    return HttpResponse{200, service.PrometheusText(), "text/plain; version=0.0.4"};
  // A model that is named "stats" keeps the path of its metadata.
  if (path == "/v2/models/stats" && std::holds_alternative<Error>(service.Describe("stats", "")))
    return ResponseOf(StatisticsJson(service, "", ""), service);
  const std::optional<ModelPath> model = ParseModelPath(path);
  return model ? GetOfModel(service, *model) : std::nullopt;
}

HttpResponse ListIndex(Service& service, Upload& body) {
  const bool only_ready = body.size <= Workers::kLimits.front() && AsksOnlyForReady(body.Join());
  return {.body = IndexJson(service.Index(only_ready))};
}

}  // namespace

HttpResponse HttpResponse::Of(const Error& error, Service& service) noexcept {
  service.metrics().CountError("http", error.fault);
  try {
    return {static_cast<int>(error.fault), ErrorJson(error.message)};
  } catch (const std::bad_alloc&) {
    return {static_cast<int>(error.fault)};
  }
}

bool IsHttpProbe(std::string_view target) {
  const std::string_view path = PathOf(target);
  return path == "/v2/health/live" || path == "/v2/health/ready" || path == "/metrics";
}

CallHandle RouteHttp(Service& service, HttpRequest request,
                     std::function<void(HttpResponse)> respond) {
  const std::string path(PathOf(request.target));
  const std::optional<ModelPath> model = ParseModelPath(path);
  const bool infers = model && model->action == "infer";
  const bool posts = request.method == "POST";
  if (infers && posts) {
    Reservation memory = std::move(request.body.memory);
    auto exchange = std::make_unique<HttpExchange>(service, std::move(request), std::move(respond));
    exchange->request.model = model->name;
    exchange->request.version = model->version;
    return service.Infer(std::move(exchange), std::move(memory));
  }
  const bool lists = path == "/v2/repository/index";
  std::optional<HttpResponse> response =
      lists ? ListIndex(service, request.body) : Get(service, path);
  const bool takes_post = infers || lists;
  if (!response && !infers) {
    response = HttpResponse::Of(
        {Fault::kNotFound, "nothing is at " + Quote(path) + "; POST to /v2/models/NAME/infer"},
        service);
  } else if (takes_post ? !posts : request.method != "GET" && request.method != "HEAD") {
    response =
        HttpResponse::Of({Fault::kWrongMethod, "the method is " + Quote(request.method) +
                                                   (takes_post ? "; use POST" : "; use GET")},
                         service);
  }
  respond(std::move(response).value());
  return {};
}

}  // namespace reckv::serving
