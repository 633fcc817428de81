#include "base/bad_alloc.h"
#include "base/status.h"
#include "hstu/input/id_request.h"
#include "hstu/output/ranking.h"
#include "hstu/ranker.h"
#include "hstu/weights/files/model_files.h"
#include "reckv/hstu.h"

namespace reckv {
namespace {

int OutputsOf(const ModelConfig& config) {
  return config.kind == ModelKind::kRanking ? config.pass_outputs() : 1;
}

}  // namespace

Result<Model> Model::Load(const std::filesystem::path& folder, const Options& options,
                          const RankingOptions& ranking_defaults) {
  return CatchingBadAlloc([&]() -> Result<Model> {
    RECKV_ASSIGN_OR_RETURN(Weights weights, LoadWeights(folder));
    const int outputs = OutputsOf(weights.config);
    RECKV_RETURN_IF_ERROR(
        ResolveRanking({}, ranking_defaults, outputs).status().At("the ranking defaults"));
    RECKV_ASSIGN_OR_RETURN(Model model, Ranker::MakeModel(std::move(weights), options));
    model.ranker_->ranking_defaults_ = ranking_defaults;
    return model;
  });
}

const KvLayout& Model::kv_layout() const { return ranker_->kv_layout(); }
int Model::num_outputs() const { return OutputsOf(ranker_->config()); }
const std::string& Model::device() const { return ranker_->device_name_; }
std::string_view Model::cpu_math() const {
  if (!ranker_->devices_.is_cpu()) return "none";
  return ranker_->cpu_math_ == CpuMath::kInt16 ? "int16" : "fp32";
}

Result<RankingOptions> Ranker::RankingOf(const Request& request) const {
  return ResolveRanking(request.ranking, ranking_defaults_, OutputsOf(config()));
}

Result<std::vector<Answer>> Ranker::Score(std::span<const Request> batch, KvCache* cache,
                                          const StagedBatch* staged) {
  std::vector<RankingOptions> rankings;
  for (size_t i = 0; i < batch.size(); ++i) {
    const Result<RankingOptions> ranking = RankingOf(batch[i]);
    if (!ranking.ok()) return AtRequest(ranking.status(), i, batch.size());
    rankings.push_back(*ranking);
  }
  RECKV_ASSIGN_OR_RETURN(std::vector<Answer> answers, Forward(batch, cache, {}, staged));
  if (catalogue_) {
    catalogue_->Complete(batch, rankings, answers);
    return answers;
  }
  for (size_t i = 0; i < batch.size(); ++i) {
    answers[i].ranked = Rank(batch[i], answers[i].logits, OutputsOf(config()), rankings[i]);
  }
  return answers;
}

Result<std::vector<Answer>> Model::forward_with_kvcache(std::span<const Request> batch,
                                                        KvCache& cache) const {
  return CatchingBadAlloc([&] { return ranker_->Score(batch, &cache); });
}

Status Model::Prefetch(const Request& request, KvCache& cache) const {
  return CatchingBadAlloc([&] { return ranker_->Prefetch(request, cache); });
}

Result<std::vector<Answer>> Model::forward_nokvcache(std::span<const Request> batch) const {
  return CatchingBadAlloc([&] { return ranker_->Score(batch, nullptr); });
}

}  // namespace reckv
