// The one read path: brings blocks from every lower tier into host pages, a few layers at a time.
// It shares, paces, times and prices those reads. The uploader has them verified.
#pragma once

#include <list>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "runtime/pending_operations.h"
#include "runtime/plan/read_limit.h"
#include "runtime/tiers/tiers.h"
#include "runtime/transfer/read_queue.h"

namespace reckv {

class Reader {
 public:
  Reader(Context& context, Tiers& tiers);

  // Starts or joins the fetch of a block for `step`, which has already `waited` for shared tiers.
  FetchPtr Demand(Location from, uint64_t step, Duration waited);
  // No upload wants the fetch any more.
  void Leave(Fetch& fetch);
  // A step has timed out. Fails the fetch if it waits for its link, so that no later step joins it.
  void GiveUpIfHung(Fetch& fetch);
  // False if too many prefetches are under way already.
  bool Prefetch(Location from);
  const PendingJobs& prefetches() const { return prefetches_; }
  // Ends the prefetches of blocks that `owners` wrote, which frees their slots.
  void CancelPrefetches(const Owners& owners);
  // Fails every fetch.
  void Abandon();

  // The fetches that have failed, or of which more has arrived, since the last call.
  std::vector<FetchPtr> TakeChanged();
  // The first `layers` have passed their checksums. With `corrupt`, the next one has not.
  void NoteVerified(Fetch& fetch, int layers, bool corrupt);

  // Reads a little from each link whose estimate is missing or old.
  void Probe(Time now);
  LinkCost Cost(size_t tier, Time now) const;
  // Whether reads are being held back by a limit, which is no sign of trouble.
  bool IsPacing(Time now) const { return paced_until_ && now <= *paced_until_; }

  // Starts the reads that may start, and fails the fetches that have timed out.
  void Advance(Time now);
  Duration Rest(Time now) const;

  // Requests that hang are keeping every host page from coming free.
  bool host_is_jammed() const { return host_is_jammed_; }

 private:
  struct PendingRead {
    FetchPtr fetch;
    std::shared_ptr<StepReads> step;  // Null for a prefetch or a probe.
    int first_layer;
    int end_layer;
    Watchdog::Ticket ticket;
    Duration started_at;  // By Context::awake, as are a lane's times.
  };
  // The reading side of one link.
  struct Lane {
    Link* link;
    size_t tier;
    int layers_per_read;
    ReadQueue queue = {};
    std::list<PendingRead> reads = {};  // In flight, oldest first.
    uint64_t unrequested_bytes = 0;     // That steps are waiting for.
    Duration heard_at{};                // When a read last ended.
    Duration reported_at{};             // When its silence was last reported.
  };

  FetchPtr NewFetch(Location from);
  FetchPtr FindOrStart(Location from);
  uint64_t UnrequestedBytes(const Fetch& fetch) const;
  void NoteChange(const FetchPtr& fetch);
  void End(Fetch& fetch, bool failed);
  void FailLane(Lane& lane);
  bool MayReadAhead(const Lane& lane) const;
  bool StartRead(Lane& lane, Time now);
  void ReadEnded(std::list<PendingRead>::iterator read, bool whole);
  void WatchLane(Lane& lane);
  void WatchHostPages();
  double DelaySeconds(const Lane& lane, Time now) const;

  Context& context_;
  Tiers& tiers_;
  const Duration timeout_;
  std::vector<ReadLimit> limits_;  // By tier, as is the next.
  std::vector<size_t> first_lanes_;
  std::deque<Lane> lanes_;
  size_t next_lane_ = 0;  // The lanes take turns at a free host page, and at a read limit.
  std::optional<Time> paced_until_;  // In this round a read has had to wait until then.
  bool host_is_jammed_ = false;
  uint64_t host_releases_ = 0;
  Duration pages_moved_at_{};  // When a host page was last free, or released, or read into.
  std::list<FetchPtr> open_;
  absl::flat_hash_map<BlockKey, Fetch*, BlockKeyHash> fetches_;  // That may be joined.
  std::vector<FetchPtr> changed_;
  PendingJobs prefetches_;
};

}  // namespace reckv
