#include "hstu/model.h"

#include "base/bad_alloc.h"
#include "base/log.h"
#include "base/status.h"
#include "hstu/input/gather_rows.h"
#include "hstu/input/id_request.h"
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

// The most that GatherRows keeps for a request of so many tokens and candidates.
uint64_t GatheredBytes(LoadedModel& model, uint64_t rows) {
  constexpr uint64_t kIndexBytesPerRow = 160;
  if (!ReadsRowsFromFile(model.weights(), model.first_backend())) return 0;
  uint64_t row_bytes = 1;
  for (const Tensor& table : model.weights().embeddings)
    row_bytes = std::max<uint64_t>(row_bytes, table.row_bytes());
  return std::min(rows, kMaxGatheredBytes / row_bytes) * (row_bytes + kIndexBytesPerRow);
}

Result<std::vector<Answer>> Score(const ModelCore& core, std::span<const Request> batch,
                                  KvCache* cache) {
  const Time arrived = std::chrono::steady_clock::now();
  std::vector<PreparedRequest> requests;
  requests.reserve(batch.size());
  for (const Request& request : batch) {
    Result<PreparedRequest> prepared = core.Prepare(request, cache);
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
      ranking_defaults_(ranking_defaults),
      finisher_(loaded_->catalogue(), description_.num_outputs) {}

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

Result<PreparedRequest> ModelCore::PrepareInputs(const Request& request,
                                                 const KvCache* cache) const {
  RECKV_ASSIGN_OR_RETURN(PreparedRequest prepared, PrepareIds(loaded_->weights(), cap_, request));
  if (cache == nullptr) return prepared;
  loaded_->NameHistory(*cache, prepared);
  if (prepared.dropped_events > 0 && cap_warning_due_.exchange(false))
    Log(LogLevel::kWarning, cap_.warning());
  return prepared;
}

Result<PreparedRequest> ModelCore::Prepare(const Request& request, const KvCache* cache) const {
  RECKV_ASSIGN_OR_RETURN(
      const RankingOptions ranking,
      ResolveRanking(request.ranking, ranking_defaults_, description_.num_outputs));
  RECKV_ASSIGN_OR_RETURN(PreparedRequest prepared, PrepareInputs(request, cache));
  prepared.ranking = ranking;
  return prepared;
}

Result<std::vector<Answer>> ModelCore::Finish(std::span<PreparedRequest> requests,
                                              absl::FunctionRef<Status()> checkpoint) const {
  Pacer pacer(checkpoint);
  return finisher_.Finish(requests, pacer);
}

uint64_t ModelCore::PeakBytes(const Request& request) const {
  // The request's places in the engine's and the cache's records.
  constexpr uint64_t kRecordBytes = 4 * kKiB;
  // A token has a name for the cache, and a share of its block's records. A cap copies its id and
  // its time.
  constexpr uint64_t kBytesPerToken = 40;
  const ModelConfig& config = loaded_->config();
  const uint64_t ids = request.context.capacity() + request.items.capacity() +
                       request.actions.capacity() + request.candidates.capacity() +
                       request.timestamps.capacity();
  const uint64_t tokens =
      std::min<int64_t>(config.Tokens(std::ssize(request.items)), config.max_seq_len);
  // A cap lists the events, and may sort them.
  const uint64_t prepared = 2 * request.items.size() * sizeof(size_t) + tokens * kBytesPerToken;
  const uint64_t rows = description_.retrieves ? 1 : request.candidates.size();
  const uint64_t outputs =
      rows * config.pass_outputs() * sizeof(float) * (loaded_->audits() ? 2 : 1);
  const Result<RankingOptions> ranking =
      ResolveRanking(request.ranking, ranking_defaults_, description_.num_outputs);
  return kRecordBytes + ids * sizeof(int64_t) + prepared + GatheredBytes(*loaded_, tokens + rows) +
         outputs + (ranking.ok() ? finisher_.PeakBytes(request, *ranking) : 0);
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

uint64_t Model::PeakBytes(const Request& request) const { return core_->PeakBytes(request); }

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
    RECKV_ASSIGN_OR_RETURN(const PreparedRequest prepared, core_->PrepareInputs(request, &cache));
    RECKV_RETURN_IF_ERROR(core_->loaded().CheckCache(cache));
    cache.Prefetch(HistoryOf(core_->loaded().config(), prepared));
    return {};
  });
}

}  // namespace reckv
