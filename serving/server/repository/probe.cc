#include "serving/server/repository/probe.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "base/status.h"
#include "base/units.h"
#include "device/codec.h"
#include "hstu/model.h"
#include "hstu/run/audit.h"

namespace reckv::serving {
namespace {

constexpr int kMaxProbePageSize = 32;
constexpr int kProbeCandidates = 4;

// The ids come from all over the model's tables. Of two such requests, the shorter history is the
// start of the longer one.
Request ProbeRequest(const Weights& weights, int64_t tokens) {
  const ModelConfig& config = weights.config;
  std::mt19937_64 random(1);
  const auto id_of = [&](const IdTable& table) {
    return table.IdOfRow(static_cast<int64_t>(random() % table.rows()));
  };
  Request request = {.user_vector = config.kind == ModelKind::kRetrieval};
  for (size_t table = 0; table < config.context_tables.size(); ++table)
    request.context.push_back(id_of(weights.id_tables[table]));
  for (int i = 0; i < kProbeCandidates; ++i)
    request.candidates.push_back(id_of(weights.item_ids()));
  int64_t time = 1'700'000'000;
  for (int64_t events = 0; events < config.max_events(); ++events) {
    if (events > 0 && config.CacheableTokens(events) >= tokens) break;
    request.items.push_back(id_of(weights.item_ids()));
    if (config.action_table) request.actions.push_back(id_of(weights.id_tables.back()));
    request.timestamps.push_back(time += int64_t{1} << random() % 20);
  }
  return request;
}

// Its cache has no tier below the host, and room for a few blocks.
Options ProbeOptions(const Options& served, const KvLayout& layout) {
  constexpr uint64_t kBlocks = 8;
  Options options = {.device = served.device,
                     .page_size = std::min(served.page_size, kMaxProbePageSize),
                     .prefix_cache_min_tokens = 0,
                     .offload_codec = served.offload_codec,
                     .transfer_threads = 1,
                     .restore = Restore::kLoad};
  const uint64_t token_bytes =
      layout.num_layers * (2 * ElementBytes(layout.dtype) * layout.num_heads * layout.head_dim +
                           sizeof(float) * layout.inputs.width);
  const uint64_t bytes = kMiB + kBlocks * options.page_size * token_bytes;
  options.gpu_cache_gb = options.cpu_cache_gb = static_cast<double>(bytes) / kGiB;
  return options;
}

// Gives the logits, and then any user vector. `cache` may be null.
Result<std::vector<float>> FiniteScores(const Model& model, const Request& request,
                                        KvCache* cache) {
  RECKV_ASSIGN_OR_RETURN(std::vector<Answer> answers,
                         cache != nullptr ? model.forward_with_kvcache({&request, 1}, *cache)
                                          : model.forward_nokvcache({&request, 1}));
  std::vector<float> scores = std::move(answers[0].logits);
  std::ranges::copy(answers[0].user_vector, std::back_inserter(scores));
  for (const float score : scores) {
    if (std::isfinite(score)) continue;
    return InvalidArgument(
        "a score is %f; check the checkpoint for weights that have diverged, and that its "
        "activations fit its dtype",
        score);
  }
  return scores;
}

Status CheckHit(const Model& model, const Request& request, KvCache& cache,
                std::span<const float> uncached) {
  RECKV_ASSIGN_OR_RETURN(const std::vector<float> cached, FiniteScores(model, request, &cache));
  const auto [one, other] = std::ranges::mismatch(cached, uncached);
  if (one == cached.end() ||
      (model.device() != "cpu" &&
       AgreeWithinRounding(cached, uncached, cache.layout().dtype, OffloadCodec::kNone))) {
    return {};
  }
  return InvalidArgument(
      "a score is %.9g from the cache and %.9g without it; serve the model with --no-cache, and "
      "report this",
      *one, *other);
}

Status Probe(const Model& model, const Options& options, bool cached) {
  const Weights& weights = ModelCore::Of(model)->loaded().weights();
  const int page_size = std::min(options.page_size, kMaxProbePageSize);
  const Request request = ProbeRequest(weights, 2 * page_size + 1);
  RECKV_ASSIGN_OR_RETURN(const std::vector<float> uncached, FiniteScores(model, request, nullptr));
  if (!cached) return {};

  Result<KvCache> cache =
      KvCache::Open(ProbeOptions(options, model.kv_layout()), model.kv_layout());
  // The version is not to blame, and so is tried again.
  if (!cache.ok()) return Unavailable("%s", cache.status().message());
  // One block is stored, the history grows by another, and then both come back from the host.
  RECKV_RETURN_IF_ERROR(FiniteScores(model, ProbeRequest(weights, page_size), &*cache).status());
  RECKV_RETURN_IF_ERROR(CheckHit(model, request, *cache, uncached));
  RECKV_RETURN_IF_ERROR(cache->Evict(Tier::kGpu));
  // No bound on a lossy codec's error holds for every sound model.
  const bool lossy = RoundingOf(cache->offload_codec()) != OffloadCodec::kNone;
  return lossy ? FiniteScores(model, request, &*cache).status()
               : CheckHit(model, request, *cache, uncached);
}

}  // namespace

Status ProbeModel(const Model& model, const Options& options, bool cached) {
  return Probe(model, options, cached).At("it failed the probe");
}

}  // namespace reckv::serving
