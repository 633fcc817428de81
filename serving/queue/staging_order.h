// Decides which request gets its pages on one device next, and so starts its loads.
//
// Requests go in order of arrival, within two budgets. Loads may take half of the pool, so that a
// slow disk leaves room for hits. Other requests gain nothing from an early start, and long ones
// would keep their pages for long, so of those only the next batches of each size class hold any.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "serving/queue/batch_schedule.h"
#include "serving/queue/queued_request.h"

namespace reckv::serving {

// What a request does if the pool has no room for it.
enum class IfFull : uint8_t {
  kRetry,        // Requests that go before it hold the pages.
  kRunUncached,  // Only longer requests do, and those might keep them for seconds.
  kWait,         // No request does, so the cache decides how long waiting pays.
};

class StagingOrder {
 public:
  // So many `stagers` may be at work at once.
  StagingOrder(const BatchSchedule& schedule, int64_t pool_pages, size_t stagers)
      : schedule_(schedule), pool_pages_(pool_pages), stagers_(stagers) {}

  // The list for a request that follows another, waits, or is being staged.
  RequestList& ListFor(const QueuedRequest& request);
  // The estimated time of the requests in those lists, before any correction.
  double BacklogSeconds(size_t size_class, bool with_loads) const;

  bool HasWork() const;
  // Whether the next load may not start until others have got further.
  bool HoldsBackLoads() const;
  size_t FreeStagers() const;
  QueuedRequest* Next(Time now);
  // When Next may give a request that found no room.
  Time NextRetry() const;
  IfFull IfFullFor(const QueuedRequest& request) const;

  // A request holds pages from the start of its staging. Its cost may change only while it does
  // not.
  void SetHoldsPages(QueuedRequest& request, bool holds);
  void NoRoom(QueuedRequest& request, Time now);
  // A request has ended, so there may be room.
  void RetryNow();

 private:
  enum Kind : uint8_t { kHit, kNewHistory, kLoad, kKinds };

  bool MayStage(Kind kind, size_t size_class, int64_t loading_pages) const;
  bool MayLoad(const QueuedRequest& request, int64_t loading_pages) const;

  const BatchSchedule& schedule_;
  const int64_t pool_pages_;
  const size_t stagers_;
  std::array<BySize<RequestList>, kKinds> waiting_;
  BySize<RequestList> following_;
  BySize<RequestList> staging_;
  BySize<RequestList> without_room_;
  BySize<size_t> holders_ = {};
  BySize<Time> retry_at_ = {};
  Duration retry_after_ = {};
};

}  // namespace reckv::serving
