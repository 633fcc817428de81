#include "benchmarks/server/remote_model.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_join.h"
#include "base/json.h"
#include "base/quote.h"
#include "base/status.h"

namespace reckv::bench {
namespace {

// A server answers the calls about its models at once.
constexpr double kLongestInquirySeconds = 10;

Result<JsonDocument> DocumentOf(const cli::HttpReply& reply) {
  if (!reply.ok()) return Unavailable("%s", reply.Explain());
  Result<JsonDocument> document = JsonDocument::Parse(reply.json(), {.remedy = ""});
  if (document.ok()) return document;
  return Unavailable("the answer is %s; check that the URL leads to `reckv serve`",
                     Quote(reply.body));
}

// Gives an absent value if the list has no such tensor.
JsonValue TensorNamed(JsonValue tensors, std::string_view name) {
  for (const JsonValue tensor : tensors) {
    if (tensor["name"].string() == name) return tensor;
  }
  return JsonValue();
}

}  // namespace

Result<std::unique_ptr<RemoteModel>> RemoteModel::Connect(const ServerSettings& settings) {
  RECKV_ASSIGN_OR_RETURN(std::unique_ptr<cli::HttpClient> client,
                         cli::HttpClient::Start(settings.ca_file));
  std::unique_ptr<RemoteModel> model(new RemoteModel(settings, std::move(client)));
  RECKV_RETURN_IF_ERROR(model->ReadFacts().At(settings.url.shown));
  return model;
}

Result<std::string> RemoteModel::FindOnlyModel() {
  const cli::HttpReply reply =
      client_->Call({.url = settings_.url.base + "/v2/repository/index",
                     .body = R"({"ready":true})",
                     .headers = {"Content-Type: application/json"},
                     .timeout_s = std::min(settings_.timeout_s, kLongestInquirySeconds)});
  if (reply.status / 100 == 4) {
    return Unavailable("it does not list its models (%s); check the URL, or give --model-name",
                       reply.Explain());
  }
  RECKV_ASSIGN_OR_RETURN(const JsonDocument index, DocumentOf(reply));
  std::set<std::string> names;
  for (const JsonValue entry : index.root()) {
    if (entry["state"].string() == "READY") names.insert(entry["name"].Text());
  }
  // Every server lists these, which take JSON for the real models.
  for (const char* helper : {"rank", "prefetch", "forget"}) names.erase(helper);
  if (names.size() == 1) return *names.begin();
  if (names.empty()) return Unavailable("no model is ready; wait for /v2/health/ready");
  const auto quote = [](std::string* out, const std::string& name) { *out += Quote(name); };
  return InvalidArgument("it serves %s; choose one with --model-name",
                         absl::StrJoin(names, ", ", quote));
}

Status RemoteModel::ReadFacts() {
  RECKV_ASSIGN_OR_RETURN(facts_.name,
                         settings_.model.empty() ? FindOnlyModel() : Result(settings_.model));
  model_url_ = settings_.url.base + "/v2/models/" + cli::EscapeForPath(facts_.name);
  if (!settings_.version.empty())
    model_url_ += "/versions/" + cli::EscapeForPath(settings_.version);
  const auto get = [&](const std::string& url) {
    return DocumentOf(client_->Call(
        {.url = url, .timeout_s = std::min(settings_.timeout_s, kLongestInquirySeconds)}));
  };
  RECKV_ASSIGN_OR_RETURN(const JsonDocument metadata, get(model_url_));
  const JsonValue outputs = metadata.root()["outputs"];
  if (TensorNamed(outputs, "TOKEN_COUNTS").is_absent()) {
    return InvalidArgument("the model %s has no output TOKEN_COUNTS; name an HSTU model of RecKV's",
                           Quote(facts_.name));
  }
  facts_.retrieves = !TensorNamed(outputs, "USER_VECTOR").is_absent();
  facts_.gives_timings = !TensorNamed(outputs, "TIMINGS").is_absent();

  // --model-dir can stand in for the config, which is no part of the protocol's core.
  const Result<JsonDocument> config = get(model_url_ + "/config");
  if (!config.ok()) return {};
  facts_.uses_time =
      TensorNamed(config->root()["input"], "TIMESTAMPS")["optional"].boolean() != true;
  const JsonValue parameters = config->root()["parameters"];
  if (!parameters.is_object()) return {};
  for (const JsonValue parameter : parameters)
    facts_.parameters.emplace(parameter.key(), parameter["string_value"].string().value_or(""));
  return {};
}

Status RemoteModel::Prefetch(Request request) {
  Send(request, Wanted::kPrefetch, [](const Result<Answer>&) {});
  return {};
}

void RemoteModel::Submit(Request request, Deadline /*deadline*/, Engine::Done done) {
  Send(request, facts_.gives_timings ? Wanted::kLogitsAndTimings : Wanted::kLogits,
       std::move(done));
}

void RemoteModel::Send(const Request& request, Wanted wanted, Engine::Done done) {
  cli::HttpCall call = EncodeRequest(request, takes_actions_, wanted);
  call.url = model_url_ + "/infer";
  call.timeout_s = settings_.timeout_s;
  client_->Send(std::move(call),
                [this, wanted, candidates = request.candidates.size(), done = std::move(done)](
                    const cli::HttpReply& reply) { done(Count(reply, wanted, candidates)); });
}

Result<Answer> RemoteModel::Count(const cli::HttpReply& reply, Wanted wanted, size_t candidates) {
  const bool prefetches = wanted == Wanted::kPrefetch;
  Result<ServedAnswer> served = reply.ok()
                                    ? DecodeAnswer(reply, wanted, candidates)
                                    : Result<ServedAnswer>(Unavailable("%s", reply.Explain()));
  const MutexLock lock(mutex_);
  if (served.ok()) {
    ++(prefetches ? counts_.prefetches : counts_.answered);
    if (!prefetches) ++counts_.versions[served->version];
    return std::move(served->answer);
  }
  const bool shed = reply.status == 429;
  ++(shed ? counts_.shed : counts_.failed);
  CallCounts::Cause& cause =
      counts_
          .causes[(prefetches ? "prefetch, " : "") + (reply.ok() ? "bad answer" : reply.Cause())];
  if (cause.calls++ == 0) cause.first = reply.ok() ? served.status().message() : reply.Detail();
  return Status(shed ? StatusCode::kResourceExhausted : StatusCode::kUnavailable,
                served.status().message());
}

CallCounts RemoteModel::Counts() {
  client_->Drain();
  const MutexLock lock(mutex_);
  return counts_;
}

}  // namespace reckv::bench
