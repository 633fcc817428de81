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

std::string RankedJson(std::span<const RankedItem> ranked, bool signed_items) {
  std::string json = "[";
  for (const auto& [item, score] : ranked) {
    json += json.size() == 1 ? R"({"item":)" : R"(,{"item":)";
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
  return json + ']';
}

std::string AnswerJson(const AnswerForm& form, const Answer& answer, size_t outputs) {
  std::string json = R"({"user":)" + form.user + R"(,"logits":)" +
                     LogitsJson(answer.logits, outputs) + R"(,"ranked":)" +
                     RankedJson(answer.ranked, form.signed_items);
  if (form.user_vector) {
    json += R"(,"user_vector":)";
    AppendFloats(answer.user_vector, json);
  }
  return json + R"(,"tokens":)" + cli::TokensJson(answer.tokens) + '}';
}

}  // namespace

std::string LogitsJson(std::span<const float> logits, size_t outputs) {
  std::string json = "[";
  for (size_t first = 0; first < logits.size(); first += outputs) {
    if (first > 0) json += ',';
    AppendFloats(logits.subspan(first, outputs), json);
  }
  return json + ']';
}

std::string AnswersJson(const RequestLine& line, std::span<const Result<Answer>> answers,
                        size_t outputs) {
  std::string json;
  for (size_t i = 0; i < answers.size(); ++i) {
    if (i > 0) json += ',';
    json += answers[i].ok() ? AnswerJson(line.forms[i], *answers[i], outputs)
                            : ErrorJson(answers[i].status());
  }
  return line.is_batch ? '[' + json + ']' : json;
}

std::string ErasureJson(std::span<const uint64_t> erased_blocks) {
  const uint64_t total = std::reduce(erased_blocks.begin(), erased_blocks.end());
  return R"({"ok":true,"erased_blocks":)" + std::to_string(total) + '}';
}

std::string ErrorJson(const Status& error) {
  return R"({"error":)" + cli::StringJson(error.message()) + '}';
}

}  // namespace reckv::tools
