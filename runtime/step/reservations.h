// Grants batches their pages, and takes them back, publishing what was computed in them.
#pragma once

#include <list>
#include <memory>
#include <span>
#include <vector>

#include "runtime/index/recent_requests.h"
#include "runtime/step/lookup.h"
#include "runtime/step/room_queue.h"
#include "runtime/transfer/downloader.h"

namespace reckv {

class Reservations {
 public:
  Reservations(Context& context, Tiers& tiers, Reader& reader, Uploader& uploader,
               Downloader& downloader);

  const Lookup& lookup() const { return lookup_; }
  std::vector<size_t> Missing(Reservation& batch, const BeginOptions& begin) const RECKV_MAY_YIELD;
  // The seconds that the cache would save the batch at `begin.cost`.
  double EstimateSavedSeconds(Reservation& batch, const BeginOptions& begin) const RECKV_MAY_YIELD;
  // Leases all the pages of `batch` and starts its loads, or holds none if the pool has no room.
  bool TryGrant(Reservation& batch, const BeginOptions& begin) RECKV_MAY_YIELD;

  RoomQueue& waiters() RECKV_NEEDS_LOCK { return waiters_; }
  // Whether a newcomer may go ahead of the steps that wait for room. It may if each of them will
  // still fit, beside it and all that went ahead before it, once the older steps have ended.
  bool MayOvertake(const Reservation& batch) const RECKV_NEEDS_LOCK;
  // Whether the batch would fit beside the open steps and the waiting ones, so that only transfers
  // which are about to end can be in its way.
  bool FitsBesideSteps(const Reservation& batch) const RECKV_NEEDS_LOCK;
  // The steps that are open, or wait for room, on the devices that the batch may use.
  size_t StepsAhead(const Reservation& batch) const RECKV_NEEDS_LOCK;
  // When a step that had not gone ahead of others last ended on one of those devices.
  Time QueueMovedAt(const Reservation& batch) const RECKV_NEEDS_LOCK;

  // Lets go of some cached pages, which `marks` may still be reading, to compute them instead.
  void GiveUp(Reservation& batch, std::span<const size_t> pages,
              std::vector<StreamMark> marks) RECKV_MAY_YIELD;
  // Leases fresh pages in place of those that were given up, all or none.
  bool TryReplace(Reservation& batch, std::span<const size_t> pages) RECKV_MAY_YIELD;

  // Ends a step. Its pages are released, and if `committed` published, once `marks` are reached.
  void End(std::unique_ptr<Reservation> batch, bool committed,
           std::vector<StreamMark> marks) RECKV_MAY_YIELD;
  // For a step that had no memory to end. Its pages stay leased until the cache closes.
  void Abandon(std::unique_ptr<Reservation> batch) RECKV_NEEDS_LOCK {
    batch->next_abandoned = std::move(abandoned_);
    abandoned_ = std::move(batch);
  }
  // Adds the fences of the ended steps.
  void Watch(FencePoller& fences) const RECKV_NEEDS_LOCK;
  // Publishes and releases the pages of the ended steps that are over, as far as `fences` know.
  void Reap(const FencePoller& fences) RECKV_MAY_YIELD;
  // Polls the fences of every ended step and upload, and reaps them.
  void ReapCompleted() RECKV_MAY_YIELD;
  // The same for the commits that may add blocks to `user`'s histories. So a caller that has waited
  // for its stream finds what it has committed, and other requests poll nothing.
  void ReapCommitsFor(UserId user) RECKV_MAY_YIELD;
  // Tells the first waiter if the room in the pools has changed.
  void AnnounceRoom() RECKV_NEEDS_LOCK;
  Duration NextWakeup() const RECKV_NEEDS_LOCK;

  uint64_t leased_pages() const RECKV_NEEDS_LOCK { return leased_pages_; }
  // The commits whose blocks are not published yet.
  const PendingOperations& commits() const RECKV_NEEDS_LOCK { return commits_; }

 private:
  size_t PagesToFill(const Reservation& batch, const Sequence& sequence,
                     std::span<const Route> routes) const RECKV_MAY_YIELD;
  bool Fill(Reservation& batch, const Sequence& sequence, std::span<const Route> routes,
            bool prefix_only) RECKV_MAY_YIELD;
  void CountRequest(const Reservation& batch, const Sequence& sequence,
                    std::span<const Route> routes) RECKV_NEEDS_LOCK;
  void LeaveUploads(Reservation& batch) RECKV_MAY_YIELD;
  void ReleasePages(Reservation& batch) const RECKV_MAY_YIELD;
  void LeaseInputSlots(Reservation& batch) RECKV_MAY_YIELD;
  // Finishes an ended batch, now or once the device is done with its pages.
  void FinishWhenOver(std::unique_ptr<Reservation> batch) RECKV_MAY_YIELD;
  void Finish(std::unique_ptr<Reservation> ended) RECKV_MAY_YIELD;
  void Publish(Reservation& batch, const Sequence& sequence) RECKV_MAY_YIELD;

  Context& context_;
  Tiers& tiers_;
  Reader& reader_;
  Uploader& uploader_;
  Downloader& downloader_;
  const Lookup lookup_;
  RecentRequests recent_;
  std::vector<int> open_steps_;     // The open steps on each device, but for spare ones.
  std::vector<size_t> open_pages_;  // The pages that open steps hold on each device.
  size_t overtaking_pages_ = 0;     // The pages of the open steps that went ahead of a waiter.
  uint64_t leased_pages_ = 0;       // The pages of all open and ending steps.
  uint64_t last_step_ = 0;
  std::list<std::unique_ptr<Reservation>> ending_;
  std::unique_ptr<Reservation> abandoned_;  // A chain, so that adding to it allocates nothing.
  PendingOperations commits_;
  RoomQueue waiters_;
  std::vector<uint32_t> announced_room_;  // Each pool's room, as the waiters last heard of it.
  std::vector<Time> queue_moved_at_;      // QueueMovedAt for each device.
};

}  // namespace reckv
