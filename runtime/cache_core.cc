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

// A round that starts later than this has had to wait for a core.
constexpr Duration kUsualWakeUp = std::chrono::microseconds(100);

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
void LeakOnPurpose(std::unique_ptr<CacheState> state) {
  static std::atomic<CacheState*> kept;  // A leak checker sees this list as reachable.
  CacheState* const last = state.release();
  last->next_leaked = kept.exchange(last);
}

// Collects what the devices have finished.
void PollDevices(CacheState& cache) RECKV_MAY_YIELD {
  const Time now = cache.context.Now();
  FencePoller fences;
  if (now >= cache.next_background_poll || !cache.reservations.waiters().empty()) {
    cache.next_background_poll = now + kBackgroundPoll;
    cache.reservations.Watch(fences);
    cache.downloader.Watch(fences);
  }
  for (size_t gpu = 0; gpu < cache.tiers->gpus.size(); ++gpu) cache.uploader.Watch(gpu, fences);
  cache.uploader.WatchPeers(fences);
  fences.Poll(cache.context.lock);
  cache.downloader.Reap(fences, cache.context.Now());
  cache.uploader.Reap(fences);
  cache.reservations.Reap(fences);
}

// One turn of the control thread: collects what has ended, and starts what can start. Says how long
// that thread may then sleep.
Duration AdvanceTransfers(CacheState& cache) RECKV_MAY_YIELD {
  Context& context = cache.context;
  const Time began = context.Now();
  context.awake.Advance(began);
  if (const Time due = std::exchange(context.round_due_at, Time::max()); due < began - kUsualWakeUp)
    context.control_delay += began - due;
  for (Job& job : context.scheduler.TakeFinished()) {
    if (job.out_of_memory) throw std::bad_alloc();
    if (job.done) job.done();
    context.lock.Checkpoint();
  }
  for (const std::unique_ptr<LowerTier>& tier : cache.tiers->lower) tier->Poll(context.Now());
  PollDevices(cache);

  // Whatever has happened so far, the rest of this round sees to.
  context.lock.TakeWakeUp();
  const uint64_t releases = cache.tiers->Releases();
  if (const Time now = context.Now(); cache.downloader.IsStarved(now))
    cache.downloader.Advance(now);
  context.lock.Yield();
  cache.reader.Advance(context.Now());
  context.lock.Yield();
  cache.uploader.Advance(context.Now());
  context.lock.Yield();
  cache.downloader.Advance(context.Now());
  cache.writer.Advance();
  for (const std::unique_ptr<LowerTier>& tier : cache.tiers->lower) tier->Submit();
  cache.reservations.AnnounceRoom();
  context.collected_at = began;
  context.lock.NotifyChanged();

  // What a later part has done may be what an earlier one was waiting for.
  if (context.lock.TakeWakeUp() || cache.tiers->Releases() != releases) return Duration::zero();
  const bool watching = std::ranges::any_of(cache.tiers->lower, &LowerTier::NeedsWatching);
  return std::min({cache.reader.NextWakeup(context.Now()), cache.uploader.NextWakeup(),
                   cache.downloader.NextWakeup(), cache.writer.NextWakeup(),
                   cache.reservations.NextWakeup(), watching ? context.awake.tick() : kIdle});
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
  return KvCache(core, core->NamesFor(core->shape_.layout));
}

std::shared_ptr<const BlockNames> CacheCore::NamesFor(const KvLayout& layout) const {
  return std::make_shared<BlockNames>(
      BlockNames{layout, {GeometryOf(shape_).Describe(), layout, options_}});
}

CacheCore::CacheCore(Options options, PoolShape shape, Platform platform)
    : options_(std::move(options)),
      platform_(std::move(platform)),
      shape_(std::move(shape)),
      process_(getpid()),
      lock_(*platform_.scheduler) {}

Status CacheCore::Start() {
  const CacheLock::Hold hold(lock_);
  auto context = std::make_unique<Context>(
      Context{options_, shape_, GeometryOf(shape_), *platform_.scheduler, lock_});
  context->stats.device = platform_.device_name;
  context->stats.io_engine = "none";
  context->stats.offload_codec = NameOf(shape_.codec);
  RECKV_ASSIGN_OR_RETURN(std::unique_ptr<Tiers> tiers, Tiers::Open(*context, platform_));
  for (const GpuTier& gpu : tiers->gpus) gpu_nodes_.push_back(gpu.device->numa_node());
  const int workers = context->workers = WorkersFor(options_, *tiers);
  auto state = std::make_unique<CacheState>(std::move(context), std::move(tiers));
  if (options_.restore == Restore::kAuto) {
    state->reader.Probe(Now());
    for (size_t gpu = 0; gpu < state->tiers->gpus.size(); ++gpu) state->uploader.Probe(gpu, Now());
  }
  state_ = std::move(state);
  Status started = platform_.scheduler->Start([this] { return RunRound(); },
                                              {workers, platform_.topology, gpu_nodes_});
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
  if (state_->tiers->HasPendingIo()) LeakOnPurpose(std::move(state_));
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
    const Duration sleep = AdvanceTransfers(*state_);
    state_->context.round_due_at = Now() + sleep;
    return sleep;
  } catch (const std::bad_alloc&) {
    return kIdle;
  }
}

void CacheCore::DrainWriteBacks() {
  const CacheLock::Hold hold(lock_);
  AwaitWriteBacks(*state_, /*below_host=*/true);
}

}  // namespace reckv
