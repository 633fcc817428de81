#include "hstu/model.h"

#include "base/bad_alloc.h"
#include "base/status.h"
#include "hstu/input/id_request.h"
#include "hstu/input/request_rows.h"
#include "hstu/output/ranking.h"
#include "hstu/weights/files/model_files.h"

namespace reckv {
namespace {

ModelDescription DescriptionOf(const ModelConfig& config) {
  const bool retrieves = config.kind == ModelKind::kRetrieval;
  return {.retrieves = retrieves,
          .context_tables = config.context_tables,
          .takes_actions = config.action_table.has_value(),
          .uses_time = config.uses_time(),
          .max_seq_len = config.max_seq_len,
          .hidden_size = config.hidden_size,
          .num_outputs = retrieves ? 1 : config.pass_outputs()};
}

Result<std::vector<Answer>> Score(const ModelCore& core, std::span<const Request> batch,
                                  KvCache* cache) {
  const Time arrived = std::chrono::steady_clock::now();
  std::vector<PreparedRequest> requests;
  requests.reserve(batch.size());
  for (const Request& request : batch) {
    Result<PreparedRequest> prepared = core.Prepare(request, cache != nullptr);
    if (!prepared.ok()) {
      // If the weights were overwritten, the request may be meant for the new ones.
      RECKV_RETURN_IF_ERROR(core.loaded().weights().CheckFile());
      return AtRequest(prepared.status(), requests.size(), batch.size());
    }
    requests.push_back(*std::move(prepared));
  }
  RECKV_RETURN_IF_ERROR(core.loaded().Run(requests, cache, arrived));
  return core.Finish(requests);
}

}  // namespace

ModelCore::ModelCore(std::unique_ptr<LoadedModel> loaded, const Options& options,
                     const RankingOptions& ranking_defaults)
    : loaded_(std::move(loaded)),
      description_(DescriptionOf(loaded_->config())),
      cap_(options, loaded_->weights()),
      ranking_defaults_(ranking_defaults) {}

Result<Model> ModelCore::Open(Weights weights, const Options& options,
                              const RankingOptions& ranking_defaults, LoadOverrides overrides) {
  if (weights.config.kind == ModelKind::kStack) {
    return InvalidArgument(
        "the model's kind is stack, which takes vectors and not ids; open it as a Stack");
  }
  const int outputs = DescriptionOf(weights.config).num_outputs;
  RECKV_RETURN_IF_ERROR(
      ResolveRanking({}, ranking_defaults, outputs).status().At("the ranking defaults"));
  RECKV_ASSIGN_OR_RETURN(auto loaded,
                         LoadedModel::Open(std::move(weights), options, std::move(overrides)));
  return Model(
      std::shared_ptr<ModelCore>(new ModelCore(std::move(loaded), options, ranking_defaults)));
}

Result<PreparedRequest> ModelCore::PrepareInputs(const Request& request, bool for_cache) const {
  RECKV_ASSIGN_OR_RETURN(PreparedRequest prepared, PrepareIds(loaded_->weights(), cap_, request));
  if (for_cache) SetCacheTokens(loaded_->config(), prepared);
  return prepared;
}

Result<PreparedRequest> ModelCore::Prepare(const Request& request, bool for_cache) const {
  RECKV_ASSIGN_OR_RETURN(
      const RankingOptions ranking,
      ResolveRanking(request.ranking, ranking_defaults_, description_.num_outputs));
  RECKV_ASSIGN_OR_RETURN(PreparedRequest prepared, PrepareInputs(request, for_cache));
  prepared.ranking = ranking;
  return prepared;
}

Result<std::vector<Answer>> ModelCore::Finish(std::span<PreparedRequest> requests,
                                              absl::FunctionRef<Status()> checkpoint) const {
  Time checked = std::chrono::steady_clock::now();
  std::vector<Answer> answers(requests.size());
  for (size_t i = 0; i < requests.size(); ++i) {
    if (std::chrono::steady_clock::now() - checked > std::chrono::milliseconds(2)) {
      RECKV_RETURN_IF_ERROR(checkpoint());
      checked = std::chrono::steady_clock::now();
    }
    PreparedRequest& request = requests[i];
    answers[i].tokens = request.sources;
    if (description_.retrieves) continue;
    answers[i].logits = std::move(request.outputs);
    answers[i].ranked =
        Rank(*request.given, answers[i].logits, description_.num_outputs, request.ranking);
  }
  if (description_.retrieves) loaded_->catalogue()->Complete(requests, answers);
  return answers;
}

FinishCost ModelCore::FinishCostOf(const PreparedRequest& request) const {
  constexpr double kSecondsPerRanked = 1e-7;
  constexpr double kBytesPerSecond = 3e10;
  const Tensor& items = loaded_->weights().catalogue.weight;
  const Request& given = *request.given;
  const double scan = given.retrieve > 0 ? items.size_bytes() / kBytesPerSecond : 0;
  const size_t ranked = given.candidates.size() + std::min(given.retrieve, items.rows);
  return {scan, scan / 16 + ranked * kSecondsPerRanked};
}

Result<Model> Model::Load(const std::filesystem::path& folder, const Options& options,
                          const RankingOptions& ranking_defaults) {
  return CatchingBadAlloc([&]() -> Result<Model> {
    RECKV_ASSIGN_OR_RETURN(Weights weights, LoadWeights(folder));
    return ModelCore::Open(std::move(weights), options, ranking_defaults);
  });
}

const KvLayout& Model::kv_layout() const { return core_->loaded().kv_layout(); }
const ModelDescription& Model::description() const { return core_->description(); }
const std::string& Model::device() const { return core_->loaded().device_name(); }
ModelStats Model::Stats() const { return core_->loaded().Stats(); }

std::string_view Model::cpu_math() const {
  if (!core_->loaded().runner().devices().is_cpu()) return "none";
  return core_->loaded().cpu_math() == CpuMath::kInt16 ? "int16" : "fp32";
}

uint64_t Model::PeakBytes(const Request& request) const {
  const int64_t items = core_->loaded().weights().catalogue.weight.rows;
  const uint64_t ranked =
      request.candidates.size() + std::clamp<int64_t>(request.retrieve, 0, items);
  const uint64_t history = request.context.size() + request.items.size() + request.actions.size() +
                           request.timestamps.size();
  return 4 * kKiB + description().hidden_size * 2 * sizeof(float) + history * 4 * sizeof(int64_t) +
         ranked * (3 * sizeof(RankedItem) + num_outputs() * sizeof(float));
}

Status Model::CheckHealth() const {
  return CatchingBadAlloc([&] { return core_->loaded().weights().CheckFile(); });
}

Result<std::vector<Answer>> Model::forward_with_kvcache(std::span<const Request> batch,
                                                        KvCache& cache) const {
  return CatchingBadAlloc([&] { return Score(*core_, batch, &cache); });
}

Result<std::vector<Answer>> Model::forward_nokvcache(std::span<const Request> batch) const {
  return CatchingBadAlloc([&] { return Score(*core_, batch, nullptr); });
}

Status Model::Prefetch(const Request& request, KvCache& cache) const {
  return CatchingBadAlloc([&]() -> Status {
    RECKV_RETURN_IF_ERROR(CheckHealth());
    RECKV_ASSIGN_OR_RETURN(const PreparedRequest prepared,
                           core_->PrepareInputs(request, /*for_cache=*/true));
    RECKV_RETURN_IF_ERROR(core_->loaded().CheckCache(cache));
    cache.Prefetch(HistoryOf(core_->loaded().config(), prepared));
    return {};
  });
}

}  // namespace reckv
