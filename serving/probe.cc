#include "serving/probe.h"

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

constexpr int kBlockTokens = 32;
constexpr int kProbeCandidates = 4;
// Each reads one row of each context table.
constexpr int kShortProbes = 16;
// The long history takes some milliseconds from the requests of the version that is in service.
constexpr double kLongProbeCpuFlops = 4e9;
constexpr double kLongProbeGpuFlops = 1e12;
constexpr int32_t kLongProbeMaxTokens = 1 << 15;

// The ids come from all over the model's tables. Of two requests of one user, the shorter history
// is the start of the longer one. It is no longer than the model allows.
Request ProbeRequest(const Weights& weights, UserId user, int64_t tokens) {
  const ModelConfig& config = weights.config;
  std::mt19937_64 random(user);
  const auto id_of = [&](const IdTable& table) {
    return table.IdOfRow(static_cast<int64_t>(random() % table.rows()));
  };
  Request request = {.user = user, .user_vector = config.kind == ModelKind::kRetrieval};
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

int32_t LongProbeTokens(const Model& model) {
  const ComputeMeter& meter = ModelCore::Of(model)->loaded().runner().meter();
  const double flops = model.device() == "cpu" ? kLongProbeCpuFlops : kLongProbeGpuFlops;
  int32_t tokens = kLongProbeMaxTokens;
  while (tokens > kBlockTokens && meter.Count({0, tokens}).total() > flops) tokens -= tokens / 8;
  return tokens;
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
        "a score is %f for a history of length %d; check the checkpoint for weights that have "
        "diverged, and that its activations fit its dtype",
        score, request.items.size());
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

Status ProbeHits(const Model& model, const Weights& weights, KvCache& cache) {
  const Request request = ProbeRequest(weights, /*user=*/0, 2 * kBlockTokens + 1);
  RECKV_ASSIGN_OR_RETURN(const std::vector<float> uncached, FiniteScores(model, request, nullptr));
  // One block is stored, the history grows by another, and then both come back from the host.
  RECKV_RETURN_IF_ERROR(
      FiniteScores(model, ProbeRequest(weights, request.user, kBlockTokens), &cache).status());
  RECKV_RETURN_IF_ERROR(CheckHit(model, request, cache, uncached));
  RECKV_RETURN_IF_ERROR(cache.Evict(Tier::kGpu));
  // No bound on a lossy codec's error holds for every sound model.
  const bool lossy = RoundingOf(cache.offload_codec()) != OffloadCodec::kNone;
  return lossy ? FiniteScores(model, request, &cache).status()
               : CheckHit(model, request, cache, uncached);
}

Status Probe(const Model& model, KvCache* cache) {
  const Weights& weights = ModelCore::Of(model)->loaded().weights();
  for (int user = 1; user <= kShortProbes + 1; ++user) {
    const int32_t tokens = user <= kShortProbes ? 1 : LongProbeTokens(model);
    RECKV_RETURN_IF_ERROR(
        FiniteScores(model, ProbeRequest(weights, user, tokens), nullptr).status());
  }
  return cache != nullptr ? ProbeHits(model, weights, *cache) : Status();
}

}  // namespace

Result<KvCache> OpenProbeCache(const Options& served, const KvLayout& layout) {
  constexpr uint64_t kTokens = uint64_t{8} * kBlockTokens;
  const uint64_t token_bytes =
      layout.num_layers * (2 * ElementBytes(layout.dtype) * layout.num_heads * layout.head_dim +
                           sizeof(float) * layout.inputs.width);
  const double size_gb = ToGiB(kMiB + kTokens * token_bytes);
  return KvCache::Open({.device = served.device,
                        .gpu_cache_gb = size_gb,
                        .cpu_cache_gb = size_gb,
                        .page_size = std::min(served.page_size, kBlockTokens),
                        .prefix_cache_min_tokens = 0,
                        .offload_codec = served.offload_codec,
                        .transfer_threads = 1,
                        .restore = Restore::kLoad},
                       layout);
}

Status ProbeModel(const Model& model, KvCache* cache) {
  return Probe(model, cache).At("it failed the probe");
}

}  // namespace reckv::serving
