#include "runtime/grant.h"

#include <algorithm>

#include "base/status.h"

namespace reckv {
namespace {

// A write-back holds a page only for one copy, but its thread may have to wait for a core.
constexpr Duration kLongestWriteBack = std::chrono::milliseconds(50);

// A step waits until `deadline`, and beyond it while the line moves at least once a `turn`.
struct RoomDeadline {
  Time deadline = Time::max();
  Duration turn{};
};

Duration MaxWait(const Context& context, const BeginOptions& options) {
  const std::chrono::duration<double> wait =
      options.max_wait.value_or(std::chrono::milliseconds(context.options.load_timeout_ms));
  return FromSeconds(std::max(wait.count(), 0.0));
}

// Waiting for a pool that is held is worth no more than the hits would save, and a miss nothing.
// But while the steps ahead end as often as this one could compute its blocks beside them, it would
// only take the device from them. And waiting for write-backs lets a small pool store anything.
RoomDeadline DeadlineFor(CacheState& cache, Reservation& batch, const BeginOptions& options,
                         Time began) RECKV_MAY_YIELD {
  if (options.max_wait || !options.cost) return {};
  const Reservations& reservations = cache.reservations;
  RoomDeadline room = {batch.arrived +
                       FromSeconds(reservations.EstimateSavedSeconds(batch, options))};
  if (batch.blocks.empty()) return room;
  double seconds = 0;
  for (const Sequence& sequence : batch.sequences) {
    seconds += options.cost->Seconds({0, sequence.blocks * cache.context.shape.page_size});
  }
  const auto ahead = static_cast<double>(std::max<size_t>(reservations.StepsAhead(batch), 1));
  room.turn = FromSeconds(std::max(seconds, LeastWaitSeconds(batch, *options.cost)) * ahead);
  if (reservations.FitsBesideSteps(batch))
    room.deadline = std::max(room.deadline, began + kLongestWriteBack);
  return room;
}

// True if all the answers came in time. If not, the step does without the shared tiers.
bool AskSharedTiers(CacheState& cache, Reservation& batch,
                    const BeginOptions& options) RECKV_MAY_YIELD {
  Context& context = cache.context;
  const std::vector<size_t> missing = cache.reservations.Missing(batch, options);
  if (missing.empty()) return false;

  const Time start = context.Now();
  Time late_at = Time::max();
  if (context.options.restore == Restore::kAuto && options.cost) {
    // The answer may be no, so it is worth only a part of what a hit would spare.
    double worth = 0;
    for (const size_t block : missing) {
      const auto begin = static_cast<int32_t>(batch.blocks[block].position);
      worth += options.cost->Seconds({begin, begin + context.shape.page_size}) / 2;
    }
    if (!cache.remote_lookup.MayAnswerWithin(FromSeconds(worth), start)) return false;
    late_at = start + FromSeconds(std::max(worth, LeastWaitSeconds(batch, *options.cost)));
  }
  std::vector<BlockInfo> questions;
  for (const size_t block : missing) {
    questions.push_back(batch.blocks[block]);
    if (const BlockInfo* const former = batch.former.at(block)) questions.push_back(*former);
    context.lock.Checkpoint();
  }
  const std::shared_ptr<RemoteQuery> query = cache.remote_lookup.Ask(questions);
  Timeout timeout(std::chrono::milliseconds(context.options.load_timeout_ms), start);
  for (Time now = start; !query->done() && !timeout.expired() && now < late_at;) {
    context.lock.Await(query->answered, std::min(late_at, timeout.NextCheck(now)));
    now = context.Now();
    batch.ask_time += timeout.Advance(now);
  }
  if (query->done()) return true;
  if (timeout.expired()) cache.remote_lookup.ReportTimeout(*query);
  ++(timeout.expired() ? context.stats.load_timeouts : context.stats.late_loads);
  return false;
}

Status NoSpareRoom() {
  return ResourceExhausted(
      "other steps hold the gpu tier or wait for it; try the spare step later");
}

}  // namespace

double LeastWaitSeconds(const Reservation& batch, const ComputeCost& cost) {
  constexpr double kWakingSeconds = 0.25e-3;
  double uncached = cost.other_seconds;
  for (const Sequence& sequence : batch.sequences) uncached += cost.Seconds({0, sequence.tokens});
  return std::clamp(uncached / 2, kWakingSeconds, kSchedulingSeconds);
}

Status GrantPages(CacheState& cache, Reservation& batch, const BeginOptions& options) {
  Context& context = cache.context;
  Reservations& reservations = cache.reservations;
  for (const Sequence& sequence : batch.sequences) reservations.ReapCommitsFor(sequence.user);
  batch.asked = cache.tiers->HasSharedTier() && AskSharedTiers(cache, batch, options);
  batch.overtakes = reservations.waiters().RivalsOf(batch.named_gpu).count > 0;
  if (batch.spare)
    return !batch.overtakes && reservations.TryGrant(batch, options) ? Status() : NoSpareRoom();
  if (reservations.MayOvertake(batch) && reservations.TryGrant(batch, options)) return {};

  batch.overtakes = false;
  Timeout timeout(MaxWait(context, options), context.Now());
  const RoomDeadline room = DeadlineFor(cache, batch, options, context.Now());
  RoomQueue::Waiter waiter(reservations.waiters(), batch.named_gpu, batch.pages.size(),
                           /*goes_first=*/false);
  while (true) {
    reservations.ReapCompleted();
    waiter.TakeNotification();
    if (waiter.is_first() && reservations.TryGrant(batch, options)) return {};
    const Time now = context.Now();
    timeout.Advance(now);
    const Time deadline = std::max(room.deadline, reservations.QueueMovedAt(batch) + room.turn);
    if (timeout.expired() || now >= deadline) break;
    // A long attempt lets go of the lock, and so may have missed its call.
    if (!waiter.TakeNotification()) {
      context.lock.Await(waiter.turn(), std::min(deadline, timeout.NextCheck(now)));
    }
  }
  return ResourceExhausted(
      "other steps hold the gpu tier, and %d pages did not come free in time; run the batch "
      "uncached, or raise gpu_cache_gb",
      batch.pages.size());
}

// What was given up comes free as soon as the device lets go of it, unless another step shares it.
Status ReplacePages(CacheState& cache, Reservation& batch, std::span<const size_t> pages,
                    const BeginOptions& options) {
  Context& context = cache.context;
  if (batch.spare) {
    const bool wanted = cache.reservations.waiters().RivalsOf(batch.named_gpu).count > 0;
    return !wanted && cache.reservations.TryReplace(batch, pages) ? Status() : NoSpareRoom();
  }
  Duration wait = std::max(MaxWait(context, options), 2 * kLongestWriteBack);
  if (options.cost && !options.max_wait) {
    const int32_t page_size = context.shape.page_size;
    double saving = 0;
    for (const Sequence& sequence : batch.sequences) {
      for (int32_t i = 0; i < sequence.blocks; ++i) {
        if (batch.pages[sequence.first_page + i].source == Source::kCompute) continue;
        saving += options.cost->Seconds({i * page_size, (i + 1) * page_size});
      }
    }
    wait = std::max(std::min(FromSeconds(saving), MaxWait(context, options)),
                    FromSeconds(LeastWaitSeconds(batch, *options.cost)));
  }
  // Ahead of the steps that have not begun, since this one holds pages that they wait for.
  RoomQueue::Waiter waiter(cache.reservations.waiters(), batch.named_gpu, pages.size(),
                           /*goes_first=*/true);
  for (Timeout timeout(wait, context.Now()); !cache.reservations.TryReplace(batch, pages);
       timeout.Advance(context.Now())) {
    if (timeout.expired()) {
      return ResourceExhausted(
          "%d blocks must be recomputed, but other steps hold the gpu tier; run the batch uncached",
          pages.size());
    }
    context.lock.Await(waiter.turn(), timeout.NextCheck(context.Now()));
  }
  return {};
}

}  // namespace reckv
