#include "runtime/cache_core.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <new>
#include <utility>

#include "base/log.h"
#include "base/machine.h"
#include "base/status.h"
#include "base/units.h"
#include "runtime/index/block_geometry.h"
#include "runtime/maintenance.h"

namespace reckv {
namespace {

// For queued write-backs at close, and again for the I/O that is then in flight.
constexpr Duration kClosingTime = std::chrono::seconds(2);

// One worker verifies and copies about as fast as one drive reads.
int WorkersFor(const Options& options, const Tiers& tiers) {
  if (options.transfer_threads > 0) return options.transfer_threads;
  size_t links = 0;
  for (const std::unique_ptr<LowerTier>& tier : tiers.lower) links += tier->links().size();
  return std::min(static_cast<int>(2 + 2 * links), UsableCores());
}

void ExplainInputsCodec(OffloadCodec wanted, const PoolShape& shape) {
  if (!StoresInputs(wanted)) return;
  const KvLayout& layout = shape.layout;
  if (layout.num_layers == 1) {
    LogWarning("offload_codec is %s, but a model of one layer has no inputs to store; using %s",
               NameOf(wanted), NameOf(shape.codec));
  } else if (!shape.stores_inputs()) {
    LogWarning(
        "offload_codec is %s, but this model's layer inputs (%d wide, %d bytes a token) are no "
        "smaller than its K and V (2 x %d wide); using %s",
        NameOf(wanted), layout.inputs.width, InputRowBytes(wanted, layout),
        layout.num_heads * layout.head_dim, NameOf(shape.codec));
  } else if (wanted == OffloadCodec::kInputs && layout.inputs.type == LayerInputs::Type::kFp32 &&
             shape.host_layer_bytes() == shape.page_layer_bytes()) {
    LogWarning(
        "offload_codec is %s, but fp32 inputs are no smaller than this model's K and V, so only "
        "layer 0 is saved; use cpu_math int16, or inputs_int8",
        NameOf(wanted));
  }
  if (!shape.stores_inputs()) return;
  LogInfo(
      "offload_codec %s takes %.3g GiB on each device besides gpu_cache_gb, for new blocks' inputs",
      NameOf(wanted), ToGiB(shape.device_bytes() - shape.pool_bytes()));
}

// The kernel may yet write to memory whose I/O hangs, so it must never be freed or reused.
void KeepForever(std::unique_ptr<CacheState> state) {
  static std::atomic<CacheState*> kept;  // Reachable, and so no leak to a leak checker.
  CacheState* const last = state.release();
  last->kept_before = kept.exchange(last);
}

}  // namespace

Result<KvCache> CacheCore::Open(const Options& options, const KvLayout& layout, Platform platform) {
  RECKV_ASSIGN_OR_RETURN(PoolShape shape, ShapeOf(options, layout));
  RECKV_ASSIGN_OR_RETURN(const uint32_t pages, PagesFor(options, shape));
  shape.pages = static_cast<int32_t>(pages);
  ExplainInputsCodec(options.offload_codec, shape);
  // The child of a fork has the cache's memory but not its threads, and so cannot close it.
  const auto close = [](const CacheCore* core) {
    if (!core->InForkedChild()) delete core;
  };
  std::shared_ptr<CacheCore> core(new CacheCore(options, std::move(shape), std::move(platform)),
                                  close);
  RECKV_RETURN_IF_ERROR(core->Start());
  return KvCache(core, core->NamesFor(core->layout()));
}

std::shared_ptr<const BlockNames> CacheCore::NamesFor(const KvLayout& layout) const {
  return std::make_shared<BlockNames>(
      BlockNames{layout, {GeometryOf(shape_).Describe(), layout, options_}});
}

Status CacheCore::CheckSameShape(const KvLayout& layout) const {
  Options unnamed = options_;
  unnamed.model_version.clear();
  RECKV_ASSIGN_OR_RETURN(const PoolShape other, ShapeOf(unnamed, layout));
  if (GeometryOf(other).Describe() == GeometryOf(shape_).Describe()) return {};
  return InvalidArgument("the cache holds blocks of %s, not of %s; open another one for this model",
                         GeometryOf(shape_).Describe(), GeometryOf(other).Describe());
}

CacheCore::CacheCore(Options options, PoolShape shape, Platform platform)
    : options_(std::move(options)),
      platform_(std::move(platform)),
      shape_(std::move(shape)),
      process_(getpid()),
      lock_(*platform_.scheduler) {}

Status CacheCore::Start() {
  auto context = std::make_unique<Context>(
      Context{options_, shape_, GeometryOf(shape_), *platform_.scheduler, lock_});
  context->stats.device = platform_.device_name;
  context->stats.io_engine = "none";
  context->stats.offload_codec = NameOf(shape_.codec);
  RECKV_ASSIGN_OR_RETURN(std::unique_ptr<Tiers> tiers, Tiers::Open(*context, platform_));
  const int workers = context->workers = WorkersFor(options_, *tiers);
  auto state = std::make_unique<CacheState>(std::move(context), std::move(tiers));
  if (options_.restore == Restore::kAuto) {
    state->reader.Probe(Now());
    for (size_t gpu = 0; gpu < state->tiers->gpus.size(); ++gpu) state->uploader.Probe(gpu, Now());
  }
  state_ = std::move(state);
  Status started = platform_.scheduler->Start([this] { return RunRound(); }, workers);
  if (!started.ok()) state_ = nullptr;
  return started;
}

CacheCore::~CacheCore() {
  if (!state_) return;
  try {
    Drain();
    platform_.scheduler->Stop();
    if (state_->tiers->HasPendingIo()) {
      LogWarning("an SSD does not answer; closing without freeing the memory that its I/O may use");
    }
  } catch (const std::bad_alloc&) {
    platform_.scheduler->Stop();
  }
  if (state_->tiers->HasPendingIo()) KeepForever(std::move(state_));
}

void CacheCore::Drain() {
  const CacheLock::Hold hold(lock_);
  CacheState& cache = *state_;
  cache.reader.Abandon();
  AwaitWriteBacks(cache, /*below_host=*/true,
                  Now() + (cache.tiers->lower.empty() ? Duration() : kClosingTime));
  cache.writer.Close();
  for (const Time deadline = Now() + kClosingTime;
       (cache.tiers->HasPendingIo() || cache.writer.HasWritesUnderWay()) && Now() < deadline;) {
    lock_.AwaitChange(deadline);
  }
  if (cache.writer.HasWritesUnderWay()) return;
  for (const std::unique_ptr<LowerTier>& tier : cache.tiers->lower) tier->Close();
}

bool CacheCore::InForkedChild() const { return getpid() != process_; }

Duration CacheCore::RunRound() {
  try {
    const CacheLock::Hold hold(lock_);
    lock_.Yield();  // Rounds that follow each other at once would otherwise keep callers out.
    return state_->RunRound();
  } catch (const std::bad_alloc&) {
    return kIdle;
  }
}

size_t CacheCore::FirstBlockRead(const History& history, std::span<const BlockInfo> blocks) {
  if (history.window <= 0) return 0;
  Sequence sequence = {.blocks = static_cast<int32_t>(blocks.size()), .window = history.window};
  std::vector<Route> routes;
  for (const BlockInfo& block : blocks) {
    lock_.Checkpoint();
    const BlockPresence found = PresenceOf(block.key);
    routes.push_back(found.on_gpu || found.below ? Route::kResident : Route::kCompute);
  }
  KeepUsableMatches({options_}, history.user, sequence, routes);
  return sequence.unread;
}

BlockPresence CacheCore::PresenceOf(const BlockKey& key) const {
  const Tiers& tiers = *state_->tiers;
  return {tiers.IsOnAnyGpu(key), tiers.host.Find(key) || tiers.FindBelow(key, /*asked=*/false)};
}

void CacheCore::Prefetch(const BlockKeys& keys, const History& history) {
  if (history.tokens.size() < static_cast<size_t>(options_.prefix_cache_min_tokens)) return;
  std::vector<BlockInfo> blocks;
  keys.Append(history, blocks);

  const CacheLock::Hold hold(lock_);
  Tiers& tiers = *state_->tiers;
  if (!tiers.host.index.retains()) return;
  // More than the host tier holds would only push out the first blocks again.
  size_t room = tiers.host.index.capacity();
  std::vector<BlockInfo> missing;
  for (const BlockInfo& block : std::span(blocks).subspan(FirstBlockRead(history, blocks))) {
    lock_.Checkpoint();
    if (tiers.IsOnAnyGpu(block.key)) continue;
    if (room-- == 0) break;
    if (const std::optional<SlotId> page = tiers.host.Find(block.key)) {
      tiers.host.index.Touch(*page);
    } else if (const std::optional<Location> below = tiers.FindBelow(block.key, /*asked=*/false)) {
      if (!state_->reader.Prefetch(*below)) break;
    } else {
      missing.push_back(block);
    }
  }
  if (!missing.empty() && tiers.HasSharedTier()) state_->inquirer.AskAndPrefetch(missing);
}

std::vector<BlockPresence> CacheCore::Peek(const BlockKeys& keys, const History& history) {
  std::vector<BlockInfo> blocks;
  keys.Append(history, blocks);
  std::vector<BlockPresence> found(blocks.size());

  const CacheLock::Hold hold(lock_);
  state_->reservations.Settle();
  for (size_t i = 0; i < blocks.size(); ++i, lock_.Checkpoint())
    found[i] = PresenceOf(blocks[i].key);
  return found;
}

Status CacheCore::Evict(Tier tier, std::optional<UserId> user) {
  {
    const CacheLock::Hold hold(lock_);
    AwaitCommits(*state_);  // Or their blocks would appear just after the eviction.
    // If a disk hangs, its write-backs are lost as they would be without this call.
    AwaitWriteBacks(*state_, /*below_host=*/tier != Tier::kGpu);
    if (tier != Tier::kSsd) return EvictBlocks(*state_, tier, user);
  }
  const MutexLock one_at_a_time(removal_mutex_);
  const CacheLock::Hold hold(lock_);
  return EvictBlocks(*state_, tier, user);
}

Status CacheCore::Forget(std::span<const UserId> users, ErasedBlocks& erased) {
  const MutexLock one_at_a_time(removal_mutex_);
  const CacheLock::Hold hold(lock_);
  return ForgetBlocks(*state_, users, erased);
}

Status CacheCore::Flush() {
  const CacheLock::Hold hold(lock_);
  return FlushCache(*state_);
}

void CacheCore::DrainWriteBacks() {
  const CacheLock::Hold hold(lock_);
  AwaitWriteBacks(*state_, /*below_host=*/true);
}

void CacheCore::RecordUncached(uint64_t history_tokens, Duration latency) {
  const CacheLock::Hold hold(lock_, /*counters_only=*/true);
  CacheStats& stats = state_->context.stats;
  ++stats.requests;
  ++stats.uncached_requests;
  stats.tokens.computed += history_tokens;
  stats.request_latency.Add(latency);
  stats.stall.Add(Duration::zero());
}

void CacheCore::Count(uint64_t CacheStats::*counter, uint64_t amount) {
  const CacheLock::Hold hold(lock_, /*counters_only=*/true);
  state_->context.stats.*counter += amount;
}

std::vector<UserId> CacheCore::WritersOf(const BlockKeys& keys, const History& history) {
  std::vector<BlockInfo> blocks;
  keys.Append(history, blocks);
  std::vector<UserId> writers = {history.user};

  const CacheLock::Hold hold(lock_);
  state_->reservations.Settle();
  Tiers& tiers = *state_->tiers;
  for (const BlockInfo& block : blocks) {
    const auto look_in = [&](const TierIndex& index) {
      const std::optional<SlotId> slot = index.Find(block.key);
      if (slot && index.info(*slot).owner != writers.back())
        writers.push_back(index.info(*slot).owner);
    };
    for (const GpuTier& gpu : tiers.gpus) look_in(gpu.index);
    look_in(tiers.host.index);
    for (const std::unique_ptr<LowerTier>& tier : tiers.lower) {
      for (const Link& link : tier->links()) look_in(link.index);
    }
    lock_.Checkpoint();
  }
  return writers;
}

CacheStats CacheCore::Stats() {
  try {
    const CacheLock::Hold hold(lock_);
    state_->reservations.Settle();
  } catch (const std::bad_alloc&) {  // The counters are still worth having.
  }
  const CacheLock::Hold hold(lock_, /*counters_only=*/true);
  CacheStats stats = state_->context.stats;
  state_->tiers->AddStats(stats);
  stats.leased_blocks = state_->reservations.leased_pages();
  const uint64_t image_bytes = state_->context.image().image_bytes();
  stats.block_bytes = {shape_.page_layer_bytes() * shape_.layout.num_layers, image_bytes,
                       image_bytes, image_bytes};
  stats.bytes_loaded_from.gpu = stats.peer_blocks * stats.block_bytes.gpu;
  return stats;
}

}  // namespace reckv
