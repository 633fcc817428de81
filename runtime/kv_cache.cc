#include "reckv/kv_cache.h"

#include <new>
#include <utility>

#include "base/bad_alloc.h"
#include "base/status.h"
#include "reckv/ssd_folder.h"
#include "runtime/cache_core.h"
#include "runtime/index/block_geometry.h"
#include "runtime/maintenance.h"
#include "runtime/prefetch.h"
#include "runtime/step_state.h"

namespace reckv {
namespace {

std::vector<BlockInfo> BlocksOf(const History& history, const BlockKeys& keys) {
  std::vector<BlockInfo> blocks;
  keys.Append(history, blocks);
  return blocks;
}

// Appends the owners of every copy of a block that this machine has heard of.
void AppendOwners(const Tiers& tiers, const BlockKey& key,
                  std::vector<UserId>& owners) RECKV_NEEDS_LOCK {
  const auto look_in = [&](const TierIndex& index) {
    const std::optional<SlotId> slot = index.Find(key);
    if (slot && index.info(*slot).owner != owners.back()) owners.push_back(index.info(*slot).owner);
  };
  for (const GpuTier& gpu : tiers.gpus) look_in(gpu.index);
  look_in(tiers.host.index);
  for (const std::unique_ptr<LowerTier>& tier : tiers.lower) {
    for (const Link& link : tier->links()) look_in(link.index);
  }
}

}  // namespace

Step::Step(std::unique_ptr<StepState> state) : state_(std::move(state)) {}
Step::Step(Step&&) noexcept = default;
Step& Step::operator=(Step&&) noexcept = default;
Step::~Step() = default;

const Plan& Step::plan() const { return state_->plan(); }
const PagePool& Step::pool() const { return state_->pool(); }
Result<LayerPages> Step::WaitLayer(int layer, Stream stream) {
  return CatchingBadAlloc([&] { return state_->WaitLayer(layer, stream); });
}
void Step::Interrupt() {
  try {
    state_->Interrupt();
  } catch (const std::bad_alloc&) {  // The cache has failed, so WaitLayer fails anyway.
  }
}
Status Step::Commit(Stream stream) {
  return CatchingBadAlloc([&] { return state_->Commit(stream); });
}

Result<KvCache> KvCache::Open(const Options& options, const KvLayout& layout) {
  RECKV_RETURN_IF_ERROR(options.Validate());
  RECKV_ASSIGN_OR_RETURN(Platform platform, Platform::For(options));
  try {
    return CacheCore::Open(options, layout, std::move(platform));
  } catch (const std::bad_alloc&) {
    return InvalidArgument("the tiers' indexes do not fit in memory; lower their sizes");
  }
}

Result<KvCache> KvCache::Share(const KvLayout& layout) const {
  return CatchingBadAlloc([&]() -> Result<KvCache> {
    Options unnamed = core_->options_;
    unnamed.model_version.clear();
    RECKV_ASSIGN_OR_RETURN(const PoolShape shape, ShapeOf(unnamed, layout));
    const std::string held = GeometryOf(core_->shape_).Describe();
    const std::string wanted = GeometryOf(shape).Describe();
    if (wanted != held) {
      return InvalidArgument(
          "the cache holds blocks of %s, not of %s; open another one for this model", held, wanted);
    }
    KvCache shared(core_, core_->NamesFor(layout));
    const CacheLock::Hold hold(core_->lock_);
    core_->state_->tiers->Unretire(shared.names_->keys.version());
    return shared;
  });
}

void KvCache::Retire() {
  try {
    const CacheLock::Hold hold(core_->lock_);
    CacheState& cache = *core_->state_;
    cache.reservations.ReapCompleted();
    cache.tiers->Retire(cache.context, names_->keys.version());
  } catch (const std::bad_alloc&) {  // The cache has failed, and evicts nothing any more.
  }
}

const KvLayout& KvCache::layout() const { return names_->layout; }
const std::string& KvCache::device() const { return core_->platform_.device_name; }
OffloadCodec KvCache::offload_codec() const { return core_->shape_.codec; }
bool KvCache::shares_prefixes() const { return core_->options_.share_prefixes; }

void KvCache::BindThreadNear(size_t device) const {
  if (device < core_->gpu_nodes_.size())
    core_->platform_.topology.BindThread(core_->gpu_nodes_[device]);
}

Result<Step> KvCache::Begin(std::span<const History> batch, const BeginOptions& options) {
  return CatchingBadAlloc([&]() -> Result<Step> {
    RECKV_ASSIGN_OR_RETURN(std::unique_ptr<StepState> state,
                           StepState::Begin(core_, names_->keys, batch, options));
    return Step(std::move(state));
  });
}

void KvCache::Prefetch(const History& history) { StartLoads(history, /*spare=*/false); }
void KvCache::PrefetchSpare(const History& history) { StartLoads(history, /*spare=*/true); }

void KvCache::StartLoads(const History& history, bool spare) {
  if (std::cmp_less(history.tokens.size(), core_->options_.prefix_cache_min_tokens)) return;
  try {
    const std::vector<BlockInfo> blocks = BlocksOf(history, names_->keys);
    const CacheLock::Hold hold(core_->lock_);
    StartPrefetches(*core_->state_, names_->keys, history, blocks,
                    spare ? Use::kSpare : Use::kReturning);
  } catch (const std::bad_alloc&) {  // A prefetch is only a hint.
  }
}

Result<std::vector<BlockPresence>> KvCache::Peek(const History& history) const {
  return CatchingBadAlloc([&]() -> Result<std::vector<BlockPresence>> {
    const std::vector<BlockInfo> blocks = BlocksOf(history, names_->keys);
    std::vector<BlockPresence> found(blocks.size());
    const CacheLock::Hold hold(core_->lock_);
    CacheState& cache = *core_->state_;
    cache.reservations.ReapCommitsFor(history.user);
    FormerBlocks former;
    former.Add(cache.context, *cache.tiers, names_->keys, history, blocks, /*first=*/0,
               /*will_ask=*/false);
    cache.reservations.lookup().Peek(blocks, former, found);
    return found;
  });
}

Status KvCache::Evict(Tier tier, std::optional<UserId> user) {
  return CatchingBadAlloc([&] {
    {
      const CacheLock::Hold hold(core_->lock_);
      AwaitCommits(*core_->state_);  // Their blocks would otherwise appear just after the eviction.
      // If a disk hangs, its write-backs are lost as they would be without this call.
      AwaitWriteBacks(*core_->state_, /*below_host=*/tier != Tier::kGpu);
      if (tier != Tier::kSsd) return EvictBlocks(*core_->state_, tier, user);
    }
    const MutexLock one_at_a_time(core_->removal_mutex_);
    const CacheLock::Hold hold(core_->lock_);
    return EvictBlocks(*core_->state_, tier, user);
  });
}

Status KvCache::Forget(UserId user) { return ForgetUsers({&user, 1}); }
Status KvCache::ForgetUsers(std::span<const UserId> users, std::span<uint64_t> erased_blocks) {
  KvCache* const self = this;
  return ForgetUsers({&self, 1}, users, erased_blocks);
}
Status KvCache::ForgetUsers(std::span<KvCache* const> caches, std::span<const UserId> users,
                            std::span<uint64_t> erased_blocks) {
  if (!erased_blocks.empty() && erased_blocks.size() != users.size()) {
    return InvalidArgument("erased_blocks has %d entries for %d users; give one for each, or none",
                           erased_blocks.size(), users.size());
  }
  return CatchingBadAlloc([&] {
    ErasedBlocks erased;
    Status outcome;
    for (KvCache* const cache : caches) {
      const MutexLock one_at_a_time(cache->core_->removal_mutex_);
      const CacheLock::Hold hold(cache->core_->lock_);
      if (Status status = ForgetBlocks(*cache->core_->state_, users, erased); outcome.ok())
        outcome = std::move(status);
    }
    erased.AddByUser(users, erased_blocks);
    return outcome;
  });
}

bool KvCache::ForgottenSince(UserId user, Time arrived) const {
  try {
    const CacheLock::Hold hold(core_->lock_);
    return core_->state_->context.forgotten.ForgottenSince(user, arrived);
  } catch (const std::bad_alloc&) {
    return true;  // A cache that has failed stores nothing of anyone.
  }
}

Status KvCache::ForgetWriters(const History& history) {
  return CatchingBadAlloc([&] {
    std::vector<BlockInfo> blocks = BlocksOf(history, names_->keys);
    if (history.former) names_->keys.AppendFormer(history, blocks);
    std::vector<UserId> writers = {history.user};
    {
      const CacheLock::Hold hold(core_->lock_);
      core_->state_->reservations.ReapCompleted();
      for (size_t i = 0; i < blocks.size(); ++i, core_->lock_.Checkpoint())
        AppendOwners(*core_->state_->tiers, blocks[i].key, writers);
    }
    return ForgetUsers(writers);
  });
}

Status KvCache::Flush() {
  return CatchingBadAlloc([&] {
    const CacheLock::Hold hold(core_->lock_);
    return FlushCache(*core_->state_);
  });
}

CacheStats KvCache::Stats() const {
  try {
    const CacheLock::Hold hold(core_->lock_);
    core_->state_->reservations.ReapCompleted();
  } catch (const std::bad_alloc&) {  // The counters are still worth having.
  }
  const CacheLock::Hold hold(core_->lock_, /*even_if_failed=*/true);
  const CacheState& cache = *core_->state_;
  CacheStats stats = cache.context.stats;
  cache.tiers->AddStats(stats);
  stats.leased_blocks = cache.reservations.leased_pages();
  const uint64_t image_bytes = cache.context.image().image_bytes();
  stats.block_bytes = {core_->shape_.page_layer_bytes() * layout().num_layers, image_bytes,
                       image_bytes, image_bytes};
  stats.bytes_loaded_from.gpu = stats.peer_blocks * stats.block_bytes.gpu;
  return stats;
}

void KvCache::RecordUncached(uint64_t history_tokens, std::chrono::nanoseconds latency) {
  const CacheLock::Hold hold(core_->lock_, /*even_if_failed=*/true);
  CacheStats& stats = core_->state_->context.stats;
  ++stats.requests;
  ++stats.uncached_requests;
  stats.tokens.computed += history_tokens;
  stats.request_latency.Add(latency);
  stats.stall.Add(Duration::zero());
}

void KvCache::RecordModelStats(const ModelStats& counted) {
  const CacheLock::Hold hold(core_->lock_, /*even_if_failed=*/true);
  core_->state_->context.stats += counted;
}

// Forget covers every model, so the smallest cache of any model will do.
Status ForgetStoredUsers(const Options& options, std::span<const UserId> users,
                         std::span<uint64_t> erased_blocks) {
  if (options.ssd_cache_dir.empty() && options.remote_url.empty()) return {};
  const Options smallest = {.device = "cpu",
                            .gpu_cache_gb = 1e-5,
                            .cpu_cache_gb = 1e-5,
                            .ssd_cache_dir = options.ssd_cache_dir,
                            .transfer_threads = 1,
                            .load_timeout_ms = options.load_timeout_ms,
                            .remote_url = options.remote_url};
  RECKV_ASSIGN_OR_RETURN(KvCache cache, KvCache::Open(smallest, {1, 1, 1, DType::kFp32, "any"}));
  return cache.ForgetUsers(users, erased_blocks);
}

Result<std::string> SsdGeometry(const Options& options, const KvLayout& layout) {
  RECKV_RETURN_IF_ERROR(options.Validate());
  RECKV_ASSIGN_OR_RETURN(const PoolShape shape, ShapeOf(options, layout));
  RECKV_RETURN_IF_ERROR(PagesFor(options, shape).status());
  const Geometry geometry = GeometryOf(shape);
  if (options.ssd_cache_gb > 0) RECKV_RETURN_IF_ERROR(SlotsPerFolder(options, geometry).status());
  return geometry.Describe();
}

}  // namespace reckv
