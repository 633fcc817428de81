#include "serving/server/http_routes.h"

#include <zlib.h>

#include <array>
#include <optional>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/bad_alloc.h"
#include "base/quote.h"
#include "serving/server/http_json.h"

namespace reckv::serving {
namespace {

// Of gzip or zlib, whichever it is.
Result<std::string> Inflate(std::string& packed, size_t max_bytes) {
  constexpr int kEitherHeader = MAX_WBITS + 32;
  z_stream stream = {.next_in = reinterpret_cast<Bytef*>(packed.data()),
                     .avail_in = static_cast<uInt>(packed.size())};
  int state = inflateInit2(&stream, kEitherHeader);
  const absl::Cleanup end = [&] { inflateEnd(&stream); };
  std::string plain;
  std::array<char, 1 << 14> piece;
  while (state == Z_OK && plain.size() <= max_bytes) {
    stream.next_out = reinterpret_cast<Bytef*>(piece.data());
    stream.avail_out = piece.size();
    state = inflate(&stream, Z_NO_FLUSH);
    plain.append(piece.data(), piece.size() - stream.avail_out);
  }
  if (plain.size() > max_bytes)
    return InvalidArgument("the body unpacks to over %d bytes (--max-body-mb); split it",
                           max_bytes);
  if (state == Z_STREAM_END) return plain;
  return InvalidArgument("the body is not whole gzip or deflate data; correct Content-Encoding");
}

Result<InferRequest> ReadBody(HttpRequest& request, size_t max_bytes, BinaryOutputs& outputs) {
  if (request.encoding == "gzip" || request.encoding == "deflate") {
    RECKV_ASSIGN_OR_RETURN(request.body, Inflate(request.body, max_bytes));
  } else if (!request.encoding.empty() && request.encoding != "identity") {
    return InvalidArgument("Content-Encoding is %s; use gzip, deflate or none",
                           Quote(request.encoding));
  }
  const std::string_view body = request.body;
  size_t json_bytes = body.size();
  if (!request.json_length.empty() &&
      (!absl::SimpleAtoi(request.json_length, &json_bytes) || json_bytes > body.size())) {
    return InvalidArgument(
        "Inference-Header-Content-Length is %s; give the length of the JSON, within the body's %d "
        "bytes",
        Quote(request.json_length), body.size());
  }
  return ParseInferJson(body.substr(0, json_bytes), body.substr(json_bytes), outputs);
}

HttpResponse WriteBody(const InferResponse& answer, const BinaryOutputs& outputs) {
  HttpResponse response = {.body = InferJson(answer, outputs)};
  const size_t json_bytes = response.body.size();
  for (const Tensor& tensor : answer.outputs) {
    if (!outputs.Has(tensor.name)) continue;
    response.body += tensor.bytes;
    response.content_type = "application/octet-stream";
    response.json_bytes = json_bytes;
  }
  return response;
}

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
HttpResponse YesOrNo(const Status& status) {
  return status.ok() ? HttpResponse() : HttpResponse{400, ErrorJson(status.message())};
}

std::optional<HttpResponse> GetOfModel(Service& service, const ModelPath& path) {
  if (!path.action.empty() && path.action != "ready" && path.action != "config")
    return std::nullopt;
  const std::variant<ModelInfo, Error> found = service.Describe(path.name, path.version);
  if (const Error* const error = std::get_if<Error>(&found)) {
    if (path.action != "ready") return HttpResponse::Of(*error, service);
    return HttpResponse{error->fault == Fault::kNotFound ? 404 : 400, ErrorJson(error->message)};
  }
  if (path.action == "ready") return HttpResponse();
  const auto& info = std::get<ModelInfo>(found);
  return HttpResponse{.body = path.action == "config" ? ConfigJson(info) : MetadataJson(info)};
}

std::optional<HttpResponse> Get(Service& service, const std::string& path) {
  if (path == "/v2" || path == "/v2/") return HttpResponse{.body = ServerJson()};
  if (path == "/v2/health/live") return YesOrNo(service.CheckLive());
  if (path == "/v2/health/ready") return YesOrNo(service.CheckReady());
  if (path == "/metrics")
    return HttpResponse{200, service.PrometheusText(), "text/plain; version=0.0.4"};
  const std::optional<ModelPath> model = ParseModelPath(path);
  return model ? GetOfModel(service, *model) : std::nullopt;
}

}  // namespace

HttpResponse HttpResponse::Of(const Error& error, Service& service) {
  service.metrics().CountError("http", error.fault);
  return {static_cast<int>(error.fault), ErrorJson(error.message)};
}

Cancel RouteHttp(Service& service, HttpRequest request, size_t max_body_bytes,
                 std::function<void(HttpResponse)> respond) {
  const std::string path = request.target.substr(0, request.target.find('?'));
  const std::optional<ModelPath> model = ParseModelPath(path);
  const bool infers = model && model->action == "infer";
  const bool posts = request.method == "POST";
  if (infers && posts) {
    BinaryOutputs outputs;
    Result<InferRequest> parsed =
        CatchingBadAlloc([&] { return ReadBody(request, max_body_bytes, outputs); });
    return service.Infer(model->name, model->version, std::move(parsed),
                         [&service, outputs, respond = std::move(respond)](
                             std::variant<InferResponse, Error> outcome) {
                           const Error* const error = std::get_if<Error>(&outcome);
                           respond(error ? HttpResponse::Of(*error, service)
                                         : WriteBody(std::get<InferResponse>(outcome), outputs));
                         });
  }
  const bool lists = path == "/v2/repository/index";
  std::optional<HttpResponse> response =
      lists ? HttpResponse{.body = IndexJson(service.List())} : Get(service, path);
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
