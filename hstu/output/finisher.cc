#include "hstu/output/finisher.h"

#include "hstu/output/ranking.h"
#include "hstu/output/scan.h"

namespace reckv {

Result<std::vector<Answer>> Finisher::Finish(std::span<PreparedRequest> batch, Pacer& pacer) const {
  std::vector<Answer> answers(batch.size());
  RECKV_RETURN_IF_ERROR(Retrieve(batch, answers, pacer));
  for (size_t i = 0; i < batch.size(); ++i) {
    PreparedRequest& prepared = batch[i];
    const Request& request = *prepared.given;
    Answer& answer = answers[i];
    answer.tokens = prepared.sources;
    if (catalogue_ == nullptr) {
      answer.logits = std::move(prepared.outputs);
    } else if (!request.candidates.empty()) {
      RECKV_ASSIGN_OR_RETURN(answer.logits,
                             catalogue_->Score(prepared.outputs, request.candidates, pacer));
    }
    if (request.user_vector) answer.user_vector = std::move(prepared.outputs);
    if (request.retrieve > 0) continue;
    RECKV_ASSIGN_OR_RETURN(answer.ranked,
                           Rank(request, answer.logits, num_outputs_, prepared.ranking, pacer));
  }
  return answers;
}

Status Finisher::Retrieve(std::span<const PreparedRequest> batch, std::span<Answer> answers,
                          Pacer& pacer) const {
  std::vector<const PreparedRequest*> retrieving;
  for (const PreparedRequest& request : batch) {
    if (request.given->retrieve > 0) retrieving.push_back(&request);
  }
  for (std::span rest = retrieving; !rest.empty();) {
    const std::span group = rest.first(ScanGroupSize(*catalogue_, rest));
    RECKV_ASSIGN_OR_RETURN(Scanned scanned,
                           Scan(*catalogue_, group, 0, catalogue_->items(), pacer));
    meter_.Record(scanned.work, Time::clock::now());
    for (size_t i = 0; i < group.size(); ++i)
      answers[group[i] - batch.data()].ranked = std::move(scanned.ranked[i]);
    rest = rest.subspan(group.size());
  }
  return {};
}

uint64_t Finisher::PeakBytes(const Request& request, const RankingOptions& resolved) const {
  if (catalogue_ == nullptr) return RankPeakBytes(RankingShape::Of(request, resolved));
  const auto shape = RankingShape::Of(request, resolved, catalogue_->items());
  if (request.retrieve > 0) return ScanPeakBytes(shape) + catalogue_->width() * sizeof(float);
  return std::max(Catalogue::ScorePeakBytes(shape.offered),
                  shape.offered * sizeof(float) + RankPeakBytes(shape));
}

}  // namespace reckv
