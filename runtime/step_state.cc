#include "runtime/step_state.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "base/units.h"
#include "runtime/cache_state.h"

namespace reckv {
namespace {

// Positions are 32-bit; a longer history fits no pool.
constexpr size_t kMaxHistoryTokens = size_t{1} << 30;
// Below this, lateness is the operating system's scheduling and not the disk.
constexpr double kMinLatenessSeconds = 2e-3;

Status Ended() { return InvalidArgument("the step has been committed; call Begin for a new one"); }

}  // namespace

Result<std::unique_ptr<StepState>> StepState::Begin(std::shared_ptr<CacheCore> core,
                                                    std::span<const History> batch,
                                                    const BeginOptions& options) {
  const PoolShape& shape = core->shape_;
  size_t pages = 0;
  for (const History& history : batch) {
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
  Claim claim = Claim::Describe(batch, core->keys_, core->options_);
  auto step = std::make_unique<StepState>(std::move(core), options);
  RECKV_RETURN_IF_ERROR(step->Grant(std::move(claim)));
  step->RefreshPlan();
  return step;
}

StepState::StepState(std::shared_ptr<CacheCore> core, const BeginOptions& options)
    : core_(std::move(core)), options_(options), began_(core_->Now()) {
  if (options.stream) UseStream(*options.stream);
}

StepState::~StepState() {
  if (claim_) static_cast<void>(End(/*commit=*/false));
}

Time StepState::RoomDeadline() const {
  const std::chrono::duration<double> wait =
      options_.max_wait.value_or(std::chrono::milliseconds(core_->options_.load_timeout_ms));
  return core_->Now() + FromSeconds(std::max(wait.count(), 0.0));
}

Status StepState::Grant(Claim claim) {
  MutexLock lock(core_->mutex_);
  CacheState& state = *core_->state_;
  claim.asked_remote = state.tiers->remote && AskRemote(claim);
  for (std::optional<Time> deadline;;) {
    state.claims.Settle();
    claim_ = state.claims.TryGrant(claim, options_);
    if (state.claims.TakeWakeUp()) core_->Wake();
    if (claim_) break;
    if (!deadline) deadline = RoomDeadline();
    if (!core_->Await(*deadline)) {
      return ResourceExhausted(
          "other steps hold the gpu tier, and %d pages did not come free in time; run the batch "
          "uncached, or raise gpu_cache_gb",
          claim.pages.size());
    }
  }
  device_ = state.tiers->gpus[(*claim_)->gpu].device.get();
  return {};
}

// True if all the answers came in time. If not, the step does without the remote tier.
bool StepState::AskRemote(const Claim& claim) {
  CacheState& state = *core_->state_;
  state.claims.Settle();
  const std::vector<BlockInfo> missing = state.claims.Missing(claim);
  if (missing.empty()) return false;

  const Time start = core_->Now();
  const Time stuck_at = start + std::chrono::milliseconds(core_->options_.load_timeout_ms);
  Time late_at = Time::max();
  if (core_->options_.restore == Restore::kAuto && options_.cost) {
    // The answer may be no, so it is worth only a part of what a hit would spare.
    double worth = 0;
    for (const BlockInfo& block : missing) {
      const auto begin = static_cast<int32_t>(block.position);
      worth += ComputeSeconds(*options_.cost, {begin, begin + core_->shape_.page_size}) / 2;
    }
    if (!state.remote_reader.MayAnswerWithin(FromSeconds(worth), start)) return false;
    late_at = start + FromSeconds(std::max(worth, kMinLatenessSeconds));
  }
  const std::shared_ptr<const Inquiry> inquiry = state.remote_reader.Ask(missing);
  while (!inquiry->unanswered.empty() && core_->Await(std::min(late_at, stuck_at))) {
  }
  asked_ = core_->Now() - start;
  if (inquiry->unanswered.empty()) return true;
  if (late_at < stuck_at) {
    ++state.tiers->stats.late_loads;
  } else {
    ++state.tiers->stats.load_timeouts;
    state.remote_reader.Blame(*inquiry);
  }
  return false;
}

void StepState::RefreshPlan() {
  const bool was_loading = plan_.loading;
  plan_ = (*claim_)->ToPlan(core_->shape_.page_size);
  plan_.loading |= was_loading;
}

Result<LayerPages> StepState::WaitLayer(int layer, Stream stream) {
  if (!claim_) return Ended();
  RECKV_RETURN_IF_ERROR(broken_);
  if (const int layers = core_->layout().num_layers; layer < 0 || layer >= layers) {
    return InvalidArgument("layer is %d; give one from 0 to %d", layer, layers - 1);
  }
  UseStream(stream);

  absl::InlinedVector<FencePtr, 4> fences;
  if (plan_.loading) {
    MutexLock lock(core_->mutex_);
    if (const Arrival arrival = AwaitLayer(layer); arrival != Arrival::kReady) {
      broken_ = Replan(arrival);
      RECKV_RETURN_IF_ERROR(broken_);
      return LayerPages{.replan = true};
    }
    bool rerouted = false;
    for (Claim::Page& page : (*claim_)->pages) {
      if (!page.upload) continue;
      rerouted |= std::exchange(page.source, page.upload->source) != page.upload->source;
      const FencePtr& fence = page.upload->fences[layer];
      if (fence && std::ranges::find(fences, fence) == fences.end()) fences.push_back(fence);
    }
    // A peer failed and a lower tier stood in. The caller may hold pointers into the page tables.
    if (rerouted) {
      const Plan rerouted_plan = (*claim_)->ToPlan(core_->shape_.page_size);
      std::ranges::copy(rerouted_plan.sources, plan_.sources.begin());
      std::ranges::copy(rerouted_plan.tokens, plan_.tokens.begin());
    }
  }
  for (const FencePtr& fence : fences) {
    broken_ = fence->Precede(stream);
    RECKV_RETURN_IF_ERROR(broken_);
  }
  layers_waited_ = std::max(layers_waited_, layer + 1);
  return LayerPages{.pages = pool().layer(layer)};
}

StepState::Arrival StepState::AwaitLayer(int layer) {
  const auto timeout = std::chrono::milliseconds(core_->options_.load_timeout_ms);
  std::optional<Time> began;
  Time late_at;
  Time stuck_at;
  int64_t progress = -1;
  const auto leave = [&](Arrival arrival) {
    core_->mutex_.AssumeHeld();
    if (!began) return arrival;
    const Duration stall = core_->Now() - *began;
    stalled_ += stall;
    core_->state_->tiers->stats.stall_us +=
        std::chrono::round<std::chrono::microseconds>(stall).count();
    return arrival;
  };

  while (true) {
    int64_t layers_sent = 0;
    bool ready = true;
    bool waits_for_remote = false;
    for (const Claim::Page& page : (*claim_)->pages) {
      if (!page.upload) continue;
      if (page.upload->failed) return leave(Arrival::kFailed);
      layers_sent += page.upload->layers_sent();
      ready &= page.upload->layers_sent() > layer;
      waits_for_remote |=
          page.upload->source == Source::kRemote && page.upload->layers_sent() <= layer;
    }
    if (ready) return leave(Arrival::kReady);

    const Time now = core_->Now();
    if (!began) {
      began = now;
      late_at = LateAt(layer, now);
    }
    if (std::exchange(progress, layers_sent) != layers_sent) stuck_at = now + timeout;
    // A slow server keeps making progress, so the remote tier gets one timeout for the whole step.
    const Time spent_at = waits_for_remote ? *began + timeout - asked_ - stalled_ : Time::max();
    if (!core_->Await(std::min({late_at, stuck_at, spent_at}))) {
      // After a replan, whoever spent that time may not be the one who is waited for now.
      const bool guilty =
          stuck_at <= std::min(late_at, spent_at) || (spent_at <= late_at && replans_ == 0);
      return leave(guilty ? Arrival::kTimedOut : Arrival::kLate);
    }
  }
}

// Waiting stops paying once it has overrun the plan by what giving up would cost: computing the
// outstanding blocks, and running the layers so far again. So a bad guess costs at most double.
Time StepState::LateAt(int layer, Time now) const {
  if (core_->options_.restore != Restore::kAuto || !options_.cost) return Time::max();
  const Claim& claim = **claim_;
  const int32_t page_size = core_->shape_.page_size;
  const int layers = core_->layout().num_layers;
  double outstanding = 0;
  double pass = options_.cost->other_seconds;
  for (const Claim::Line& line : claim.lines) {
    for (int32_t i = 0; i < line.pages; ++i) {
      const Claim::Page& page = claim.pages[line.first_page + i];
      const double seconds = ComputeSeconds(*options_.cost, {i * page_size, (i + 1) * page_size});
      if (page.source == Source::kCompute) pass += seconds;
      if (page.upload && page.upload->layers_sent() < layers) outstanding += seconds;
    }
  }
  const double giving_up = std::max(outstanding + pass * layer / layers, kMinLatenessSeconds);
  return now - stalled_ + FromSeconds(claim.planned_stall_seconds + giving_up);
}

Status StepState::Replan(Arrival reason) {
  CacheState& state = *core_->state_;
  CacheStats& stats = state.tiers->stats;
  if (replans_ == 2) {
    return Unavailable("the device failed a copy that it had accepted; run the batch uncached");
  }
  ++stats.replans;
  if (reason == Arrival::kLate) ++stats.late_loads;
  if (reason == Arrival::kTimedOut) ++stats.load_timeouts;
  const bool only_failed = ++replans_ == 1 && reason == Arrival::kFailed;

  const Claim& claim = **claim_;
  std::vector<size_t> lost;
  for (const Claim::Line& line : claim.lines) {
    bool prefix_broken = false;
    for (int32_t i = line.first_page; i < line.first_page + line.blocks; ++i) {
      const Upload* const upload = claim.pages[i].upload.get();
      const bool outstanding = upload && upload->layers_sent() < core_->layout().num_layers;
      if (outstanding && upload->fetch && reason == Arrival::kTimedOut) {
        upload->fetch->fetcher->GiveUpIfHung(*upload->fetch);
      }
      if ((upload && upload->failed) || (outstanding && !only_failed) ||
          (prefix_broken && claim.pages[i].source != Source::kCompute)) {
        lost.push_back(i);
        prefix_broken = options_.prefix_only;
      }
    }
  }

  RECKV_ASSIGN_OR_RETURN(std::vector<FencePtr> fences, MarkStreams());
  state.claims.GiveUp(*claim_, lost, std::move(fences));
  core_->Announce();
  // What was given up comes free as soon as the device lets go of it, unless another step shares
  // it.
  const Time deadline = std::max(RoomDeadline(), core_->Now() + std::chrono::milliseconds(100));
  while (!state.claims.TryReplace(*claim_, lost)) {
    if (!core_->Await(deadline)) {
      return ResourceExhausted(
          "%d blocks must be recomputed, but other steps hold the gpu tier; run the batch uncached",
          lost.size());
    }
  }
  RefreshPlan();
  layers_waited_ = 0;
  return {};
}

void StepState::UseStream(Stream stream) {
  if (std::ranges::find(streams_, stream) == streams_.end()) streams_.push_back(stream);
}

Result<std::vector<FencePtr>> StepState::MarkStreams() {
  std::vector<FencePtr> fences;
  for (const Stream stream : streams_) {
    RECKV_ASSIGN_OR_RETURN(FencePtr fence, device_->Mark(stream));
    if (fence) fences.push_back(std::move(fence));
  }
  return fences;
}

Status StepState::Commit(Stream stream) {
  if (!claim_) return Ended();
  UseStream(stream);
  RECKV_RETURN_IF_ERROR(broken_);
  if (const int layers = core_->layout().num_layers; plan_.loading && layers_waited_ < layers) {
    return InvalidArgument(
        "only %d of %d layers were waited for since the plan was made, so the new blocks may rest "
        "on pages that never arrived; call WaitLayer for every layer before Commit",
        layers_waited_, layers);
  }
  return End(/*commit=*/true);
}

Status StepState::End(bool commit) {
  Result<std::vector<FencePtr>> fences = MarkStreams();
  MutexLock lock(core_->mutex_);
  CacheState& state = *core_->state_;
  if (!fences.ok()) state.tiers->NoteDeviceError(fences.status());
  commit &= fences.ok();
  if (commit) {
    CacheStats& stats = state.tiers->stats;
    stats.requests += plan_.tokens.size();
    stats.request_latency.Add(core_->Now() - began_, plan_.tokens.size());
    stats.stall.Add(stalled_, plan_.tokens.size());
    for (const TokenCounts& tokens : plan_.tokens) stats.tokens += tokens;
  }
  state.claims.End(*std::exchange(claim_, std::nullopt), commit,
                   fences.ok() ? std::move(*fences) : std::vector<FencePtr>());
  core_->Announce();
  return fences.status();
}

}  // namespace reckv
