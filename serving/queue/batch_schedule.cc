#include "serving/queue/batch_schedule.h"

#include <algorithm>

namespace reckv::serving {
namespace {

using BatchState = ScheduledBatch::State;

// A batch starts when the one before has this share of its time left, which is about what the host
// needs to prepare one and to commit the other. An earlier start would make it smaller, and later.
constexpr double kOverlapShare = 0.25;
// A long batch that yielding would make late keeps the processor, if it needs so few more turns.
constexpr double kTurnsToFinish = 4;
// A batch looks past so many requests that do not fit in it.
constexpr int kMaxPassedOver = 8;

bool Misses(Time deadline, Time now, double seconds) {
  return now + FromSeconds(seconds) > deadline;
}

}  // namespace

int64_t BatchSchedule::LoadingPages() const {
  int64_t pages = 0;
  for (const RequestList& list : loading_) pages += list.load_pages();
  for (const ScheduledBatch& batch : batches_)
    pages += batch.loading() ? batch.requests.load_pages() : 0;
  return pages;
}

bool BatchSchedule::HasWork() const {
  return !std::ranges::all_of(ready_, &RequestList::empty) ||
         std::ranges::any_of(batches_, [](const ScheduledBatch& batch) {
           return batch.computes() || batch.state == BatchState::kAwaitingTurn;
         });
}

double BatchSchedule::SpentSeconds(const ScheduledBatch& batch, Time now) const {
  const bool counts = batch.state == BatchState::kComputing;
  return batch.spent_seconds + (counts ? ToSeconds(now - batch.resumed_at) : 0);
}

double BatchSchedule::RemainingSeconds(const ScheduledBatch& batch, Time now) const {
  return std::max(paces_[batch.size_class].Expected(batch.seconds) - SpentSeconds(batch, now), 0.0);
}

double BatchSchedule::BacklogSeconds(size_t size_class, bool with_loads, Time now) const {
  double seconds =
      paces_[size_class].Expected(ready_[size_class].backlog_seconds() +
                                  (with_loads ? loading_[size_class].backlog_seconds() : 0));
  for (const ScheduledBatch& batch : batches_) {
    if (batch.state != BatchState::kUnused && batch.size_class == size_class &&
        (with_loads || !batch.loading())) {
      seconds += RemainingSeconds(batch, now);
    }
  }
  return seconds;
}

double BatchSchedule::OverrunSeconds(Time now) const {
  double most = 0;
  for (const ScheduledBatch& batch : batches_) {
    if (batch.state != BatchState::kComputing) continue;
    // A long batch shows at every layer that the device still works.
    const double held = ToSeconds(now - batch.resumed_at);
    const double allowed = paces_[batch.size_class].AtMost(batch.seconds) - batch.spent_seconds;
    most = std::max(most, held - std::max(allowed, 0.0));
  }
  return most;
}

Time BatchSchedule::FreeAt() const {
  Time free_at = Time::min();
  for (const ScheduledBatch& batch : batches_) {
    if (!batch.computes()) continue;
    if (!overlaps_ || batch.pauses() || batch.state == BatchState::kBehind) return Time::max();
    free_at = batch.resumed_at +
              FromSeconds((1 - kOverlapShare) * paces_[batch.size_class].Expected(batch.seconds));
  }
  return free_at;
}

bool BatchSchedule::HasRoomForBatch(size_t size_class) const {
  size_t used = 0;
  size_t long_ones = 0;
  for (const ScheduledBatch& batch : batches_) {
    if (batch.state == BatchState::kUnused) continue;
    ++used;
    if (batch.size_class == 0) continue;
    ++long_ones;
    if (batch.size_class == size_class && !batch.loading()) return false;
  }
  return used < kMaxBatches && (size_class == 0 || long_ones < kSizeClasses);
}

std::optional<size_t> BatchSchedule::AwaitingTurn(size_t size_class) const {
  for (const ScheduledBatch& batch : batches_) {
    if (batch.state == BatchState::kAwaitingTurn && batch.size_class == size_class &&
        !batch.stopped) {
      return IndexOf(batch);
    }
  }
  return std::nullopt;
}

std::optional<size_t> BatchSchedule::NextClass() const {
  const auto start_of = [&](size_t size) {
    return std::max(served_seconds_[size], granted_at_seconds_);
  };
  std::optional<size_t> next;
  for (size_t size = 0; size < kSizeClasses; ++size) {
    if (next && start_of(*next) <= start_of(size)) continue;
    if ((!ready_[size].empty() && HasRoomForBatch(size)) || AwaitingTurn(size)) next = size;
  }
  return next;
}

Time BatchSchedule::NextStart() const {
  const Time free_at = FreeAt();
  return free_at != Time::max() && NextClass() ? free_at : Time::max();
}

QueuedRequest* BatchSchedule::NextToStream(Time now) {
  if (std::ranges::all_of(loading_, &RequestList::empty) || now < FreeAt() ||
      std::ranges::any_of(batches_, &ScheduledBatch::loading)) {
    return nullptr;
  }
  const bool idle = FreeAt() == Time::min() && !NextClass();
  QueuedRequest* next = nullptr;
  for (size_t size = 0; size < kSizeClasses; ++size) {
    if (loading_[size].empty() || !HasRoomForBatch(size)) continue;
    QueuedRequest& request = loading_[size].oldest();
    const bool overdue = ToSeconds(now - request.loaded_by) > request.cost.recompute_seconds;
    if ((idle || overdue) && (next == nullptr || request.id < next->id)) next = &request;
  }
  return next;
}

ScheduledBatch& BatchSchedule::Stream(QueuedRequest& request, Time now) {
  ScheduledBatch& batch = Open(request, now);
  batch.streams = true;
  return batch;
}

ScheduledBatch& BatchSchedule::Open(QueuedRequest& first, Time now) {
  ScheduledBatch& batch = *std::ranges::find(batches_, BatchState::kUnused, &ScheduledBatch::state);
  batch.size_class = first.work().size_class();
  batch.seconds = first.work().alone_seconds();
  batch.spent_seconds = 0;
  batch.may_grow = first.cost.may_grow && !first.finishing;
  batch.requests.Take(first);
  Grant(batch, now);
  return batch;
}

ScheduledBatch* BatchSchedule::Start(Time now) {
  const std::optional<size_t> size = now < FreeAt() ? std::nullopt : NextClass();
  if (!size || AwaitingTurn(*size)) return nullptr;
  RequestList& ready = ready_[*size];
  const double wait = BacklogSeconds(*size, /*with_loads=*/false, now) -
                      paces_[*size].Expected(ready.backlog_seconds());
  const QueuedRequest& first = ready.oldest();
  ScheduledBatch& batch = Open(ready.oldest(), now);
  if (batch.pauses()) return &batch;

  // No request joins that would make one of the batch late.
  const auto pass_deadline = [&](const QueuedRequest& request) {
    if (request.finishing || request.deadline == Time::max()) return request.deadline;
    return request.deadline - FromSeconds(request.cost.finish.alone_seconds());
  };
  Time deadline = pass_deadline(first);
  double fixed_seconds = first.work().fixed_seconds;
  double share = first.work().batch_share;
  int passed_over = 0;
  for (auto next = ready.begin(); next != ready.end() && passed_over < kMaxPassedOver;) {
    QueuedRequest& request = (next++)->second;
    const Work& work = request.work();
    const double seconds =
        batch.seconds + work.seconds + std::max(work.fixed_seconds - fixed_seconds, 0.0);
    if (share + work.batch_share > 1 + 1e-9 || request.holds_pages != first.holds_pages ||
        (request.cost.may_grow && !request.finishing) ||
        Misses(std::min(deadline, pass_deadline(request)), now, wait + paces_[0].AtMost(seconds))) {
      ++passed_over;
      continue;
    }
    deadline = std::min(deadline, pass_deadline(request));
    fixed_seconds = std::max(fixed_seconds, work.fixed_seconds);
    share += work.batch_share;
    batch.seconds = seconds;
    batch.requests.Take(request);
  }
  return &batch;
}

ScheduledBatch* BatchSchedule::Resume(Time now) {
  if (std::ranges::find(batches_, BatchState::kAwaitingTurn, &ScheduledBatch::state) ==
          batches_.end() ||
      now < FreeAt() || NextToStream(now) != nullptr) {
    return nullptr;
  }
  const std::optional<size_t> size = NextClass();
  const std::optional<size_t> index = size ? AwaitingTurn(*size) : std::nullopt;
  if (!index) return nullptr;
  Grant(batches_[*index], now);
  return &batches_[*index];
}

void BatchSchedule::Grant(ScheduledBatch& batch, Time now) {
  const bool behind = std::ranges::any_of(batches_, &ScheduledBatch::computes);
  batch.state = behind ? BatchState::kBehind : BatchState::kComputing;
  batch.resumed_at = now;
  double& served = served_seconds_[batch.size_class];
  granted_at_seconds_ = served = std::max(served, granted_at_seconds_);
}

void BatchSchedule::Release(ScheduledBatch& batch, BatchState state, Time now) {
  if (batch.state == BatchState::kComputing) {
    const double held = last_hold_seconds_[batch.size_class] = ToSeconds(now - batch.resumed_at);
    batch.spent_seconds += held;
    served_seconds_[batch.size_class] += held;
    for (ScheduledBatch& next : batches_) {
      if (next.state != BatchState::kBehind) continue;
      next.state = BatchState::kComputing;
      next.resumed_at = now;
    }
  }
  batch.state = state;
}

void BatchSchedule::AwaitLoad(ScheduledBatch& batch, Time now) {
  if (batch.loading()) Release(batch, BatchState::kAwaitingLoad, now);
}

void BatchSchedule::AwaitTurn(ScheduledBatch& batch, Time now) {
  const QueuedRequest& request = batch.requests.oldest();
  const double turn = request.work().turn_seconds;
  const double left = RemainingSeconds(batch, now);
  // Past its deadline, it goes on only if it is nearly done.
  batch.stopped |= now > request.deadline && Misses(request.deadline, now, left - turn);
  // One that has outgrown its class joins the next, as others of its class would wait for it.
  const double overrun = SpentSeconds(batch, now) - paces_[batch.size_class].AtMost(batch.seconds);
  batch.size_class = std::max(batch.size_class, request.work().ClassOf(overrun));
  const bool keeps = batch.size_class == 0 || (left <= kTurnsToFinish * turn &&
                                               Misses(request.deadline, now, 2 * left + turn));
  if (!batch.computes() || !keeps) Release(batch, BatchState::kAwaitingTurn, now);
}

void BatchSchedule::Finish(ScheduledBatch& batch, Time now) {
  // Where the host only queues the work, a batch that pauses may compute after it has let go.
  const bool timed = batch.state != BatchState::kBehind && !(overlaps_ && batch.streams) &&
                     batch.size_class == batch.requests.oldest().work().size_class();
  Release(batch, BatchState::kUnused, now);
  Pace& pace = paces_[batch.size_class];
  if (timed && (!batch.stopped || batch.spent_seconds > pace.Expected(batch.seconds)))
    pace.Record(batch.seconds, batch.spent_seconds);
  batch.streams = batch.may_grow = batch.stopped = false;
}

ScheduledBatch& BatchSchedule::BatchOf(const QueuedRequest& request) {
  return *std::ranges::find(batches_, request.list,
                            [](const ScheduledBatch& batch) { return &batch.requests; });
}

}  // namespace reckv::serving
