#include "reckv/kv_cache.h"

#include <new>
#include <utility>

#include "base/bad_alloc.h"
#include "base/status.h"
#include "reckv/ssd_folder.h"
#include "runtime/cache_core.h"
#include "runtime/index/block_geometry.h"
#include "runtime/step_state.h"

namespace reckv {

Step::Step(std::unique_ptr<StepState> state) : state_(std::move(state)) {}
Step::Step(Step&&) noexcept = default;
Step& Step::operator=(Step&&) noexcept = default;
Step::~Step() = default;

const Plan& Step::plan() const { return state_->plan(); }
const PagePool& Step::pool() const { return state_->pool(); }
Result<LayerPages> Step::WaitLayer(int layer, Stream stream) {
  return CatchingBadAlloc([&] { return state_->WaitLayer(layer, stream); });
}
void Step::Interrupt() { state_->Interrupt(); }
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
    RECKV_RETURN_IF_ERROR(core_->CheckSameShape(layout));
    return KvCache(core_, core_->NamesFor(layout));
  });
}

Result<Step> KvCache::Begin(std::span<const History> batch, const BeginOptions& options) {
  return CatchingBadAlloc([&]() -> Result<Step> {
    RECKV_ASSIGN_OR_RETURN(std::unique_ptr<StepState> state,
                           StepState::Begin(core_, names_->keys, batch, options));
    return Step(std::move(state));
  });
}

void KvCache::Prefetch(const History& history) {
  try {
    core_->Prefetch(names_->keys, history);
  } catch (const std::bad_alloc&) {  // It is only a hint.
  }
}

Status KvCache::Evict(Tier tier, std::optional<UserId> user) {
  return CatchingBadAlloc([&] { return core_->Evict(tier, user); });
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
      if (Status status = cache->core_->Forget(users, erased); outcome.ok())
        outcome = std::move(status);
    }
    erased.AddByUser(users, erased_blocks);
    return outcome;
  });
}
Status KvCache::Flush() {
  return CatchingBadAlloc([&] { return core_->Flush(); });
}
const KvLayout& KvCache::layout() const { return names_->layout; }
const std::string& KvCache::device() const { return core_->device_name(); }
OffloadCodec KvCache::offload_codec() const { return core_->codec(); }
bool KvCache::shares_prefixes() const { return core_->options().share_prefixes; }
Result<std::vector<BlockPresence>> KvCache::Peek(const History& history) const {
  return CatchingBadAlloc([&] { return Result(core_->Peek(names_->keys, history)); });
}
void KvCache::RecordUncached(uint64_t history_tokens, std::chrono::nanoseconds latency) {
  core_->RecordUncached(history_tokens, latency);
}
void KvCache::RecordUnknownIds(uint64_t tokens) { core_->Count(&CacheStats::unknown_ids, tokens); }

Status KvCache::RecordAudit(const History& history, bool matched) {
  core_->Count(&CacheStats::audits, 1);
  if (matched) return {};
  core_->Count(&CacheStats::audit_mismatches, 1);
  return CatchingBadAlloc([&] { return ForgetUsers(core_->WritersOf(names_->keys, history)); });
}

CacheStats KvCache::Stats() const { return core_->Stats(); }

// Forget covers every model, so the smallest cache of any model will do.
Status ForgetStoredUsers(const Options& options, std::span<const UserId> users,
                         std::span<uint64_t> erased_blocks) {
  if (options.ssd_cache_dir.empty() && options.remote_url.empty()) return {};
  const Options smallest = {.device = "cpu",
                            .gpu_cache_gb = 1e-5,
                            .cpu_cache_gb = 1e-5,
                            .ssd_cache_dir = options.ssd_cache_dir,
                            .load_timeout_ms = options.load_timeout_ms,
                            .remote_url = options.remote_url,
                            .transfer_threads = 1};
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
