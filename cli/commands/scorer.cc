#include "scorer.h"

#include "answer_json.h"
#include "ops.h"

namespace reckv::tools {

Scorer::Scorer(Options options, Model model, std::optional<KvCache> cache)
    : options_(std::move(options)),
      model_(std::move(model)),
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
    json += AnswerJson(AnswerForm::Of(line, i), answer, model_.num_outputs());
    if (!cache_) {
      ++uncached_stats_.requests;
      ++uncached_stats_.uncached_requests;
      uncached_stats_.tokens += answer.tokens;
    }
  }
  return line.is_batch ? '[' + json + ']' : json;
}

}  // namespace reckv::tools
