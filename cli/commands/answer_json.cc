#include "answer_json.h"

#include <cfloat>
#include <cmath>
#include <numeric>

#include "base/json.h"
#include "cli/json.h"

namespace reckv::tools {
namespace {

template <typename Float>
void AppendFloat(Float value, std::string& json) {
  const size_t start = json.size();
  AppendJsonNumber(value, json);
  // Readers take "-0" and "2" for integers.
  if (std::isfinite(value) && json.find_first_of(".e", start) == std::string::npos) json += ".0";
}

void AppendFloats(std::span<const float> values, std::string& json) {
  json += '[';
  for (size_t i = 0; i < values.size(); ++i) {
    if (i > 0) json += ',';
    AppendFloat(values[i], json);
  }
  json += ']';
}

void AppendRanked(std::span<const RankedItem> ranked, bool signed_items, std::string& json) {
  json += '[';
  for (const auto& [item, score] : ranked) {
    json += json.back() == '[' ? R"({"item":)" : R"(,{"item":)";
    json += signed_items ? std::to_string(item) : std::to_string(static_cast<uint64_t>(item));
    json += R"(,"score":)";
    // A score that no penalty has changed is spelt as its logit is.
    if (std::abs(score) <= FLT_MAX && static_cast<float>(score) == score) {
      AppendFloat(static_cast<float>(score), json);
    } else {
      AppendFloat(score, json);
    }
    json += '}';
  }
  json += ']';
}

void AppendAnswer(const AnswerForm& form, const Answer& answer, size_t outputs,
                  std::string_view more_keys, std::string& json) {
  json += R"({"user":)" + form.user + R"(,"logits":)";
  AppendLogitsJson(answer.logits, outputs, json);
  json += R"(,"ranked":)";
  AppendRanked(answer.ranked, form.signed_items, json);
  if (form.user_vector) {
    json += R"(,"user_vector":)";
    AppendFloats(answer.user_vector, json);
  }
  json += R"(,"tokens":)" + cli::TokensJson(answer.tokens);
  json.append(more_keys) += '}';
}

}  // namespace

void AppendLogitsJson(std::span<const float> logits, size_t outputs, std::string& json) {
  json += '[';
  for (size_t first = 0; first < logits.size(); first += outputs) {
    if (first > 0) json += ',';
    AppendFloats(logits.subspan(first, outputs), json);
  }
  json += ']';
}

void AppendAnswersJson(const RequestLine& line, std::span<const Result<Answer>> answers,
                       size_t outputs, std::string& json, std::string_view more_keys) {
  if (line.is_batch) json += '[';
  for (size_t i = 0; i < answers.size(); ++i) {
    if (i > 0) json += ',';
    if (answers[i].ok()) {
      AppendAnswer(line.forms[i], *answers[i], outputs, more_keys, json);
    } else {
      json += ErrorJson(answers[i].status());
    }
  }
  if (line.is_batch) json += ']';
}

uint64_t MaxJsonBytes(const Result<Answer>& answer) {
  constexpr size_t kFixedBytes = 256;
  constexpr size_t kEscapeBytes = 6;
  constexpr size_t kFloatBytes = sizeof("[-1.17549435e-38]");
  constexpr size_t kRankedBytes =
      sizeof(R"({"item":18446744073709551615,"score":-2.2250738585072014e-308})");
  if (!answer.ok()) return kFixedBytes + kEscapeBytes * answer.status().message().size();
  return kFixedBytes + kFloatBytes * (answer->logits.size() + answer->user_vector.size()) +
         kRankedBytes * answer->ranked.size();
}

std::string ErasureJson(std::span<const uint64_t> erased_blocks, std::string_view more_keys) {
  const uint64_t total = std::reduce(erased_blocks.begin(), erased_blocks.end());
  return R"({"ok":true,"erased_blocks":)" + std::to_string(total).append(more_keys) + '}';
}

std::string ErrorJson(const Status& error) {
  return R"({"error":)" + cli::StringJson(error.message()) + '}';
}

}  // namespace reckv::tools
