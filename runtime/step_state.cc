#include "runtime/step_state.h"

#include <algorithm>
#include <new>
#include <utility>

#include "base/status.h"
#include "base/units.h"
#include "runtime/grant.h"

namespace reckv {
namespace {

// Positions are 32-bit; a longer history fits no pool.
constexpr size_t kMaxHistoryTokens = size_t{1} << 30;
constexpr const char* kRestart = "on a replan, read the plan again and restart at layer 0";

Status Ended() { return InvalidArgument("the step has been committed; call Begin for a new one"); }

}  // namespace

Result<std::unique_ptr<StepState>> StepState::Begin(std::shared_ptr<CacheCore> core,
                                                    const BlockKeys& keys,
                                                    std::span<const History> histories,
                                                    const BeginOptions& options) {
  const PoolShape& shape = core->shape_;
  if (shape.stores_inputs() && !options.handles_inputs) {
    return InvalidArgument(
        "offload_codec is %s, whose blocks the caller must restore from layer inputs; use the "
        "model's forward pass, or open the cache with none, int8 or int4",
        NameOf(shape.codec));
  }
  if (const size_t devices = core->gpu_nodes_.size(); options.device >= devices) {
    return InvalidArgument("BeginOptions::device is %d, but the cache is on %s; give 0 to %d",
                           *options.device, core->platform_.device_name, devices - 1);
  }
  size_t pages = 0;
  for (const History& history : histories) {
    if (history.tokens.size() > kMaxHistoryTokens) {
      return InvalidArgument("a history has %d tokens; give at most %d", history.tokens.size(),
                             kMaxHistoryTokens);
    }
    pages += DivCeil<size_t>(history.tokens.size(), shape.page_size);
  }
  if (pages > static_cast<size_t>(shape.pages)) {
    return ResourceExhausted(
        "the batch needs %d pages, but the gpu tier has %d; split it, or raise gpu_cache_gb", pages,
        shape.pages);
  }
  auto step = std::make_unique<StepState>(std::move(core), options);
  for (const History& history : histories) {
    step->requests_ += uint64_t{1} + history.repeats;
    step->repeated_tokens_ += history.repeats * history.tokens.size();
  }
  CacheCore& cache = *step->core_;
  std::unique_ptr<Reservation> batch = Reservation::Describe(histories, keys, cache.options_);
  batch->spare = options.spare;
  batch->named_gpu = options.device;
  batch->arrived = std::min(options.arrived.value_or(step->began_), step->began_);
  {
    const CacheLock::Hold hold(cache.lock_);
    CacheState& state = *cache.state_;
    state.tiers->Unretire(keys.version());
    for (size_t i = 0; i < histories.size(); ++i) {
      const Sequence& sequence = batch->sequences[i];
      batch->former.Add(state.context, *state.tiers, keys, histories[i],
                        sequence.BlocksOf(batch->blocks), sequence.first_block, /*will_ask=*/true);
    }
    RECKV_RETURN_IF_ERROR(GrantPages(state, *batch, step->options_));
    step->device_ = state.tiers->gpus[batch->gpu].device.get();
    step->batch_ = std::move(batch);
    if (LoadProgress* const loads = step->batch_->loads.get()) {
      Context& context = state.context;
      context.round_due_at = std::min(context.round_due_at, context.Now());
      step->control_delay_at_begin_ = context.control_delay;
      loads->on_loaded = std::move(step->options_.on_loaded);
      loads->AnnounceIfLoaded();
    }
  }
  step->plan_ = step->batch_->ToPlan(shape, step->pool());
  return step;
}

StepState::StepState(std::shared_ptr<CacheCore> core, const BeginOptions& options)
    : core_(std::move(core)), options_(options), began_(core_->Now()) {
  if (options.stream) UseStream(*options.stream);
  if (options.spare) options_.cost.reset();
  if (options_.cost && !core_->shape_.stores_inputs()) options_.cost->restore_seconds_per_token = 0;
}

StepState::~StepState() {
  try {
    if (batch_ && !core_->InForkedChild()) static_cast<void>(End(/*commit=*/false));
  } catch (const std::bad_alloc&) {
    const CacheLock::Hold hold(core_->lock_, /*even_if_failed=*/true);
    if (batch_) core_->state_->reservations.Abandon(std::move(batch_));
  }
  // Leases may end only under the lock, which the child of a fork cannot take.
  [[maybe_unused]] const Reservation* const kept = batch_.release();
}

// A caller that has lost its place cannot have written every page, so its step is spoiled for good.
Status StepState::CheckOrder(int layer) const {
  if (!plan_.loading || layer <= layers_waited_) return {};
  if (replans_ > 0 && layers_waited_ == 0) {
    return InvalidArgument(
        "layer %d was waited for after a replan, so this step cannot be committed; %s", layer,
        kRestart);
  }
  return InvalidArgument(
      "layer %d was waited for before layer %d, so this step cannot be committed; wait for every "
      "layer, in order",
      layer, layers_waited_);
}

Result<LayerPages> StepState::WaitLayer(int layer, Stream stream) {
  if (!batch_) return Ended();
  RECKV_RETURN_IF_ERROR(broken_);
  if (layer < 0 || layer >= layers()) {
    return InvalidArgument("layer is %d; give one from 0 to %d", layer, layers() - 1);
  }
  UseStream(stream);
  broken_ = CheckOrder(layer);
  RECKV_RETURN_IF_ERROR(broken_);
  if (layers_waited_ == 0) restarted_blindly_ = !plan_was_read_;

  FencePtr fence;
  // A layer that is not stored has nothing to wait for, unless a peer sends it along with the rest.
  const int stored = layer - core_->shape_.first_stored_layer();
  if (plan_.loading && (stored >= 0 || batch_->loads->from_peers)) {
    const int awaited = std::max(stored, 0);
    if (!first_waited_at_) first_waited_at_ = core_->Now();
    const CacheLock::Hold hold(core_->lock_);
    if (const WaitOutcome waited = AwaitLayer(*core_->state_, awaited);
        waited != WaitOutcome::kReady) {
      broken_ = waited == WaitOutcome::kInterrupted
                    ? Unavailable("the step was interrupted; drop it")
                    : Replan(*core_->state_, waited);
      RECKV_RETURN_IF_ERROR(broken_);
      return LayerPages{.replan = true};
    }
    fence = batch_->loads->fences[awaited];
    if (std::exchange(batch_->loads->rerouted, false)) NoteReroutes();
  }
  if (fence) broken_ = fence->Precede(stream);
  RECKV_RETURN_IF_ERROR(broken_);
  layers_waited_ = std::max(layers_waited_, layer + 1);
  return LayerPages{.pages = pool().layer(layer)};
}

void StepState::Interrupt() {
  const CacheLock::Hold hold(core_->lock_);
  interrupted_ = true;
  if (batch_ && batch_->loads) batch_->loads->changed.notify_one();
}

// The caller may hold pointers into the page tables, so they stay where they are.
void StepState::NoteReroutes() {
  for (Reservation::Page& page : batch_->pages) {
    if (page.upload) page.source = page.upload->source;
  }
  const Plan rerouted = batch_->ToPlan(core_->shape_, pool());
  std::ranges::copy(rerouted.sources, plan_.sources.begin());
  std::ranges::copy(rerouted.tokens, plan_.tokens.begin());
}

StepState::WaitOutcome StepState::AwaitLayer(CacheState& cache, int layer) {
  Context& context = cache.context;
  LoadProgress& loads = *batch_->loads;
  const auto outcome = [&]() RECKV_NEEDS_LOCK -> std::optional<WaitOutcome> {
    if (!loads.HasOutcome(layer))
      return interrupted_ ? std::optional(WaitOutcome::kInterrupted) : std::nullopt;
    if (loads.failed > 0)
      return loads.timed_out > 0 ? WaitOutcome::kTimedOut : WaitOutcome::kFailed;
    return WaitOutcome::kReady;
  };
  std::optional<WaitOutcome> waited = outcome();
  if (waited) return *waited;

  const Time began = context.Now();
  const Lateness late = LateAt(context, layer, began);
  // A read that hangs fails its fetch. This is for when nothing at all moves.
  Timeout stuck(std::chrono::milliseconds(context.options.load_timeout_ms), began);
  Duration progressed_at = context.progressed_at;
  loads.awaited_layer = layer;
  Time now = began;
  for (; !(waited = outcome()); now = context.Now()) {
    stuck.Advance(now);
    if (std::exchange(progressed_at, context.progressed_at) != context.progressed_at ||
        cache.reader.IsPacing(now)) {
      stuck.Restart();
    }
    if (stuck.expired() || now >= late.of_thread) break;
    // No link is to blame for the time in which the control thread could not feed it.
    Time look_at = late.of_link + std::min(context.control_delay - control_delay_at_begin_,
                                           late.of_thread - late.of_link);
    if (now >= look_at) {
      if (!ThreadsAreBehind(cache, look_at)) break;
      context.lock.WakeControl();
      look_at = now + kUrgentPoll;
    }
    context.lock.Await(loads.changed, std::min(look_at, stuck.NextCheck(now)));
  }
  loads.awaited_layer = -1;
  stalled_ += now - began;
  if (!options_.spare)
    context.stats.stall_us += std::chrono::round<std::chrono::microseconds>(now - began).count();
  return waited.value_or(stuck.expired() ? WaitOutcome::kTimedOut : WaitOutcome::kLate);
}

// Whether what the links had delivered by `since` may still be waiting for a thread to get a core.
bool StepState::ThreadsAreBehind(CacheState& cache, Time since) const {
  return cache.context.collected_at < since ||
         std::ranges::any_of(batch_->pages, [&](const Reservation::Page& page) RECKV_NEEDS_LOCK {
           return page.upload && cache.uploader.WaitsForThread(*page.upload);
         });
}

// Waiting stops paying once it has overrun the plan by what giving up would cost: computing the
// outstanding blocks, and running the layers so far again. So a bad guess costs at most double.
StepState::Lateness StepState::LateAt(Context& context, int layer, Time now) const {
  if (context.options.restore != Restore::kAuto || !options_.cost) return {};
  const int32_t page_size = context.shape.page_size;
  double outstanding = 0;
  double pass = options_.cost->other_seconds;
  for (const Sequence& sequence : batch_->sequences) {
    for (int32_t i = 0; i < sequence.pages; ++i, context.lock.Checkpoint()) {
      const Reservation::Page& page = batch_->pages[sequence.first_page + i];
      const double seconds = options_.cost->Seconds({i * page_size, (i + 1) * page_size});
      if (page.source == Source::kCompute) pass += seconds;
      if (!page.upload) continue;
      const double restore = options_.cost->restore_seconds_per_token * page_size;
      pass += restore;
      if (page.upload->layers_sent < stored_layers()) outstanding += seconds - restore;
    }
  }
  const double giving_up = outstanding + pass * (layer + layers() - stored_layers()) / layers();
  const auto after = [&](double least) {
    return now - stalled_ + FromSeconds(batch_->planned_stall_seconds + std::max(giving_up, least));
  };
  return {after(LeastWaitSeconds(*batch_, *options_.cost)), after(kSchedulingSeconds)};
}

// The first replan after a failure gives up only what has failed. Any other gives up all that is
// outstanding.
Status StepState::Replan(CacheState& cache, WaitOutcome reason) {
  CacheStats& stats = cache.context.stats;
  if (replans_ == 2) {
    return Unavailable("the device failed a copy that it had accepted; run the batch uncached");
  }
  Result<std::vector<StreamMark>> marks = std::vector<StreamMark>();
  cache.context.lock.WhileUnlocked([&] { marks = MarkStreams(); });
  RECKV_RETURN_IF_ERROR(marks.status());
  ++stats.replans;
  if (reason == WaitOutcome::kLate) ++stats.late_loads;
  if (reason == WaitOutcome::kTimedOut) ++stats.load_timeouts;
  const bool only_failed = ++replans_ == 1 && reason == WaitOutcome::kFailed;

  std::vector<size_t> lost;
  for (Sequence& sequence : batch_->sequences) {
    const size_t lost_before = lost.size();
    bool prefix_broken = false;
    for (int32_t i = sequence.first_page; i < sequence.first_page + sequence.blocks; ++i) {
      const Upload* const upload = batch_->pages[i].upload.get();
      const bool outstanding = upload && upload->layers_sent < stored_layers();
      if (outstanding && upload->fetch && reason == WaitOutcome::kTimedOut)
        cache.reader.GiveUpIfHung(*upload->fetch, LoadError::kFailed);
      if ((upload && upload->failed()) || (outstanding && !only_failed) ||
          (prefix_broken && batch_->pages[i].source != Source::kCompute)) {
        lost.push_back(i);
        prefix_broken = options_.prefix_only;
      }
      cache.context.lock.Checkpoint();
    }
    // What is computed now may attend to the blocks that were passed over.
    while (lost.size() > lost_before && sequence.unread > 0)
      lost.push_back(sequence.first_page + --sequence.unread);
  }

  cache.reservations.GiveUp(*batch_, lost, *std::move(marks));
  batch_->loads->AnnounceIfLoaded();
  RECKV_RETURN_IF_ERROR(ReplacePages(cache, *batch_, lost, options_));
  plan_ = batch_->ToPlan(core_->shape_, pool());
  plan_.loading = true;
  layers_waited_ = 0;
  plan_was_read_ = false;
  return {};
}

void StepState::UseStream(Stream stream) {
  if (std::ranges::find(streams_, stream) == streams_.end()) streams_.push_back(stream);
}

Result<std::vector<StreamMark>> StepState::MarkStreams() {
  std::vector<StreamMark> marks;
  for (const Stream stream : streams_) {
    RECKV_ASSIGN_OR_RETURN(FencePtr fence, device_->Mark(stream));
    // A fence that has failed is kept, and fails again when it is polled.
    const Result<bool> reached = fence ? fence->Reached() : true;
    if (!reached.ok() || !*reached) marks.push_back({stream, std::move(fence)});
  }
  return marks;
}

Status StepState::Commit(Stream stream) {
  if (!batch_) return Ended();
  UseStream(stream);
  RECKV_RETURN_IF_ERROR(broken_);
  if (!plan_.loading || layers_waited_ == layers()) return End(/*commit=*/true);
  if (replans_ > 0) {
    broken_ = InvalidArgument(
        "only %d of %d layers were waited for after a replan, so this step cannot be committed; %s",
        layers_waited_, layers(), kRestart);
    return broken_;
  }
  return InvalidArgument(
      "only %d of %d layers were waited for, so the new blocks may rest on pages that never "
      "arrived; call WaitLayer for every layer before Commit",
      layers_waited_, layers());
}

// The time between a caller's waits is its pass's, unless its kernels run on after it has queued
// them.
void StepState::NotePassTime(Context& context) const {
  constexpr double kFading = 0.9;
  if (options_.cost || !first_waited_at_ || replans_ > 0 || !device_->copies_with_cpu()) return;
  const double seconds = ToSeconds(context.Now() - *first_waited_at_ - stalled_);
  context.unstated_seconds_per_page =
      std::max(seconds / static_cast<double>(batch_->pages.size()),
               kFading * context.unstated_seconds_per_page.value_or(0));
}

Status StepState::End(bool commit) {
  Result<std::vector<StreamMark>> marks = MarkStreams();
  const CacheLock::Hold hold(core_->lock_);
  CacheState& cache = *core_->state_;
  if (!marks.ok()) cache.context.NoteDeviceError(marks.status());
  commit &= marks.ok();
  if (commit && !options_.spare) {
    CacheStats& stats = cache.context.stats;
    stats.requests += requests_;
    stats.request_latency.Add(core_->Now() - began_, requests_);
    stats.stall.Add(stalled_, requests_);
    stats.tokens.gpu += repeated_tokens_;
    for (const TokenCounts& tokens : plan_.tokens) stats.tokens += tokens;
    NotePassTime(cache.context);
  }
  cache.reservations.End(std::move(batch_), commit && !restarted_blindly_,
                         marks.ok() ? std::move(*marks) : std::vector<StreamMark>());
  return marks.status();
}

}  // namespace reckv
