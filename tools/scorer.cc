#include "scorer.h"

#include <array>
#include <charconv>
#include <cmath>

#include "cli/json.h"
#include "ops.h"

namespace reckv::tools {
namespace {

void AppendFloat(float value, std::string& json) {
  if (!std::isfinite(value)) {
    json += "null";
    return;
  }
  std::array<char, 24> buffer;
  const std::string_view digits(buffer.data(),
                                std::to_chars(buffer.begin(), buffer.end(), value).ptr);
  json += digits;
  // Readers take "-0" and "2" for integers.
  if (digits.find_first_of(".e") == std::string_view::npos) json += ".0";
}

}  // namespace

std::string LogitsJson(std::span<const float> logits, size_t outputs) {
  std::string json = "[";
  for (size_t i = 0; i < logits.size(); ++i) {
    if (i > 0) json += ',';
    if (i % outputs == 0) json += '[';
    AppendFloat(logits[i], json);
    if ((i + 1) % outputs == 0) json += ']';
  }
  return json + ']';
}

Scorer::Scorer(Model model, std::optional<KvCache> cache)
    : model_(std::move(model)),
      cache_(std::move(cache)),
      uncached_stats_{.device = model_.device(), .io_engine = "none"} {}

Result<std::string> Scorer::AnswerLine(std::string_view text) {
  const Result<RequestLine> line = ParseRequestLine(text);
  if (!line.ok()) return line.status();
  return line->op ? RunOp(*line, *this) : AnswerRequests(*line);
}

Result<std::string> Scorer::AnswerRequests(const RequestLine& line) {
  const Result<std::vector<Answer>> answers =
      cache_ ? model_.forward_with_kvcache(line.requests, *cache_)
             : model_.forward_nokvcache(line.requests);
  if (!answers.ok()) return answers.status();

  std::string json;
  for (size_t i = 0; i < answers->size(); ++i) {
    const Answer& answer = (*answers)[i];
    if (i > 0) json += ',';
    json += R"({"user":)" + line.users[i] + R"(,"logits":)" +
            LogitsJson(answer.logits, model_.num_outputs()) + R"(,"tokens":)" +
            cli::TokensJson(answer.tokens) + '}';
    if (!cache_) {
      ++uncached_stats_.requests;
      ++uncached_stats_.uncached_requests;
      uncached_stats_.tokens += answer.tokens;
    }
  }
  return line.is_batch ? '[' + json + ']' : json;
}

}  // namespace reckv::tools
