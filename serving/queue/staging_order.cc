#include "serving/queue/staging_order.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace reckv::serving {
namespace {

constexpr double kBatchesAhead = 2;
// Write-backs let go of their pages without telling anyone, so a request asks again, ever later.
constexpr Duration kFirstRetry = std::chrono::microseconds(50);
constexpr double kLongestRetryInTurns = 0.25;

}  // namespace

RequestList& StagingOrder::ListFor(const QueuedRequest& request) {
  const RequestCost& cost = request.cost;
  const size_t size = cost.pass.size_class();
  if (request.state == QueuedRequest::State::kFollowing) return following_[size];
  if (request.state == QueuedRequest::State::kStaging) return staging_[size];
  return waiting_[cost.load_pages > 0 ? kLoad : cost.has_new_history() ? kNewHistory : kHit][size];
}

double StagingOrder::BacklogSeconds(size_t size_class, bool with_loads) const {
  double seconds = with_loads ? waiting_[kLoad][size_class].backlog_seconds() : 0;
  for (const BySize<RequestList>* lists :
       {&waiting_[kHit], &waiting_[kNewHistory], &following_, &staging_, &without_room_}) {
    seconds += (*lists)[size_class].backlog_seconds();
  }
  return seconds;
}

bool StagingOrder::HasWork() const {
  return std::ranges::any_of(
      std::array{&waiting_[kHit], &waiting_[kNewHistory], &staging_, &without_room_},
      [](const BySize<RequestList>* lists) {
        return !std::ranges::all_of(*lists, &RequestList::empty);
      });
}

bool StagingOrder::HoldsBackLoads() const {
  const QueuedRequest* next = nullptr;
  for (const RequestList& list : waiting_[kLoad]) {
    if (!list.empty() && (next == nullptr || list.oldest().id < next->id)) next = &list.oldest();
  }
  return next != nullptr && !MayLoad(*next, schedule_.LoadingPages());
}

size_t StagingOrder::FreeStagers() const {
  size_t free = stagers_;
  for (const RequestList& list : staging_) free -= list.size();
  return free;
}

bool StagingOrder::MayStage(Kind kind, size_t size_class, int64_t loading_pages) const {
  // A request that waits for room keeps the pages that come free. Only these overtake it: hits,
  // while loads keep it waiting anyway, and any request, while a longer one does.
  bool overtakes = kind == kHit && loading_pages > 0;
  for (size_t size = 0; size < kSizeClasses; ++size) {
    overtakes |= size > size_class && holders_[size] > 0;
    if (!without_room_[size].empty() && !overtakes) return false;
  }
  const RequestList& ready = schedule_.ready(size_class);
  return (kind == kLoad && size_class == 0) || ready.batches() < kBatchesAhead ||
         waiting_[kind][size_class].oldest().id < ready.newest_id();
}

bool StagingOrder::MayLoad(const QueuedRequest& request, int64_t loading_pages) const {
  // The last stager is kept for requests that ask no server.
  return (FreeStagers() > 1 || stagers_ == 1) &&
         (loading_pages == 0 || 2 * (loading_pages + request.cost.load_pages) <= pool_pages_);
}

QueuedRequest* StagingOrder::Next(Time now) {
  if (FreeStagers() == 0) return nullptr;
  for (size_t size = 0; size < kSizeClasses; ++size) {
    if (!without_room_[size].empty() && now >= retry_at_[size])
      return &without_room_[size].oldest();
  }
  QueuedRequest* next = nullptr;
  for (const Kind kind : {kLoad, kHit, kNewHistory}) {
    for (size_t size = 0; size < kSizeClasses; ++size) {
      RequestList& list = waiting_[kind][size];
      if (list.empty() || (next != nullptr && next->id < list.oldest().id)) continue;
      if (MayStage(kind, size, schedule_.LoadingPages())) next = &list.oldest();
    }
    // Only the oldest load may start, or small ones could keep a large one out for ever.
    if (kind == kLoad && next != nullptr && !MayLoad(*next, schedule_.LoadingPages()))
      next = nullptr;
  }
  return next;
}

Time StagingOrder::NextRetry() const {
  Time next = Time::max();
  for (size_t size = 0; size < kSizeClasses && FreeStagers() > 0; ++size) {
    if (!without_room_[size].empty()) next = std::min(next, retry_at_[size]);
  }
  return next;
}

IfFull StagingOrder::IfFullFor(const QueuedRequest& request) const {
  const auto longer = holders_.begin() + request.cost.pass.size_class() + 1;
  if (std::reduce(holders_.begin(), longer) > 0) return IfFull::kRetry;
  return std::reduce(longer, holders_.end()) > 0 ? IfFull::kRunUncached : IfFull::kWait;
}

void StagingOrder::SetHoldsPages(QueuedRequest& request, bool holds) {
  if (std::exchange(request.holds_pages, holds) == holds) return;
  size_t& holders = holders_[request.cost.pass.size_class()];
  holders = holds ? holders + 1 : holders - 1;
}

void StagingOrder::NoRoom(QueuedRequest& request, Time now) {
  const size_t size = request.cost.pass.size_class();
  without_room_[size].Take(request);
  const Duration longest = FromSeconds(kLongestRetryInTurns * request.cost.pass.turn_seconds);
  retry_after_ = std::max(std::min(2 * retry_after_, longest), kFirstRetry);
  retry_at_[size] = now + retry_after_;
}

void StagingOrder::RetryNow() {
  retry_at_ = {};
  retry_after_ = {};
}

}  // namespace reckv::serving
