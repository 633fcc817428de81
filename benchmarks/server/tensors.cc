#include "benchmarks/server/tensors.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "base/json.h"
#include "base/quote.h"
#include "base/status.h"
#include "base/time.h"

namespace reckv::bench {
namespace {

struct InputList {
  // The tensor holds the `parts` one after another.
  void Add(const char* name, std::initializer_list<std::span<const int64_t>> parts) {
    const size_t start = bytes.size();
    for (const std::span<const int64_t> part : parts)
      bytes.append(reinterpret_cast<const char*>(part.data()), part.size_bytes());
    const size_t size = bytes.size() - start;
    absl::StrAppendFormat(
        &json,
        R"(%s{"name":"%s","datatype":"INT64","shape":[%d],"parameters":{"binary_data_size":%d}})",
        json.empty() ? "" : ",", name, size / sizeof(int64_t), size);
  }

  std::string json;
  std::string bytes;
};

// Gives nothing unless the reply has that output in binary.
template <typename Element>
std::optional<std::vector<Element>> OutputOf(JsonValue root, std::string_view binary,
                                             std::string_view name) {
  for (const JsonValue output : root["outputs"]) {
    const std::optional<int64_t> size = output["parameters"]["binary_data_size"].natural();
    if (!size || *size > std::ssize(binary)) break;
    if (output["name"].string() == name) {
      std::vector<Element> values(*size / sizeof(Element));
      if (!values.empty())
        std::memcpy(values.data(), binary.data(), values.size() * sizeof(Element));
      return values;
    }
    binary.remove_prefix(*size);
  }
  return std::nullopt;
}

bool AreFinite(std::span<const float> values) {
  return std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
}

}  // namespace

cli::HttpCall EncodeRequest(const Request& request, bool takes_actions, Wanted wanted) {
  std::vector<int64_t> lengths(request.context.size(), 1);
  const int64_t candidates = std::ssize(request.candidates);
  lengths.push_back(std::ssize(request.items) + candidates);
  if (takes_actions) lengths.push_back(std::ssize(request.actions));
  InputList inputs;
  inputs.Add("USER_IDS", {{&request.user, 1}});
  inputs.Add("TOKEN_LENGTHS", {lengths});
  inputs.Add("TOKENS", {request.context, request.items, request.candidates, request.actions});
  inputs.Add("NUM_CANDIDATES", {{&candidates, 1}});
  if (request.time) {
    inputs.Add("TIMESTAMPS", {request.timestamps});
    inputs.Add("TIME", {{&*request.time, 1}});
  }
  std::string body = absl::StrCat(R"({"inputs":[)", inputs.json, "],");
  if (wanted == Wanted::kPrefetch) {
    body += R"("parameters":{"prefetch":true}})";
  } else {
    absl::StrAppend(&body, R"("outputs":[{"name":"OUTPUT"},{"name":"TOKEN_COUNTS"})",
                    wanted == Wanted::kLogitsAndTimings ? R"(,{"name":"TIMINGS"})" : "",
                    R"(],"parameters":{"binary_data_output":true}})");
  }
  return {.body = body + inputs.bytes,
          .headers = {"Content-Type: application/octet-stream",
                      absl::StrCat("Inference-Header-Content-Length: ", body.size()),
                      absl::StrCat("X-User-Id: ", request.user)}};
}

Result<ServedAnswer> DecodeAnswer(const cli::HttpReply& reply, Wanted wanted, size_t candidates) {
  const auto lacks = [&](const char* what) {
    return Unavailable("%s has no proper %s; check that the URL leads to `reckv serve`",
                       Quote(reply.json()), what);
  };
  const Result<JsonDocument> document = JsonDocument::Parse(reply.json(), {.remedy = ""});
  if (!document.ok()) return lacks("JSON");
  const JsonValue root = document->root();
  ServedAnswer served = {.version = std::string(root["model_version"].string().value_or(""))};
  if (wanted == Wanted::kPrefetch) return served;

  auto logits = OutputOf<float>(root, reply.binary(), "OUTPUT");
  if (!logits || logits->size() < candidates) return lacks("OUTPUT");
  if (!AreFinite(*logits)) return Unavailable("a logit is NaN or infinite; check the model");
  served.answer.logits = *std::move(logits);
  const auto counts = OutputOf<uint64_t>(root, reply.binary(), "TOKEN_COUNTS");
  if (!counts || counts->size() != 5 || std::ranges::max(*counts) > INT32_MAX)
    return lacks("TOKEN_COUNTS");
  served.answer.tokens = {(*counts)[0], (*counts)[1], (*counts)[2], (*counts)[3], (*counts)[4]};
  if (wanted != Wanted::kLogitsAndTimings) return served;

  const auto ms = OutputOf<float>(root, reply.binary(), "TIMINGS");
  if (!ms || ms->size() != 3 || !AreFinite(*ms)) return lacks("TIMINGS");
  const auto part = [&](size_t index) { return FromSeconds(std::max(0.0, (*ms)[index] / 1000.0)); };
  served.answer.timings = {.queue = part(0), .loads = part(1), .compute = part(2)};
  return served;
}

}  // namespace reckv::bench
