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
#include "runtime/transfer/upload.h"

namespace reckv {

class Reader {
 public:
  Reader(Context& context, Tiers& tiers);

  // Starts or joins the fetch of `block` for a step. A spare step's is read in the background.
  FetchPtr Demand(Location from, const BlockInfo& block, Standing standing,
                  const LoadProgress& step) RECKV_NEEDS_LOCK;
  // Has a fetch read at the priority of `step`, unless an earlier one waits for it.
  void Urge(const FetchPtr& fetch, const LoadProgress& step) RECKV_NEEDS_LOCK;
  // Ends a fetch that no upload wants any more, or leaves it to its prefetch.
  void Leave(Fetch& fetch) RECKV_NEEDS_LOCK;
  // Fails a fetch that is waiting for its link after a timeout, so that no later step joins it.
  void GiveUpIfHung(Fetch& fetch, LoadError error) RECKV_NEEDS_LOCK;
  // Starts or joins a fetch in the background.
  void Prefetch(Location from, const BlockInfo& block, Standing standing) RECKV_NEEDS_LOCK;
  const PendingOperations& prefetches() const RECKV_NEEDS_LOCK { return prefetches_; }
  // Ends the prefetches of blocks that `owners` wrote, which frees their slots.
  void CancelPrefetches(const Owners& owners) RECKV_MAY_YIELD;
  // Fails every fetch.
  void Abandon() RECKV_NEEDS_LOCK;

  // The fetches that have failed, or of which more has arrived, since the last call. A fetch may
  // be listed twice.
  std::vector<FetchPtr> TakeChanged() RECKV_NEEDS_LOCK { return std::exchange(changed_, {}); }
  // Notes that the first `layers` passed their checksums, and with `corrupt` that the next failed.
  void NoteVerified(Fetch& fetch, int layers, bool corrupt) RECKV_NEEDS_LOCK;

  // Reads a little from each link whose estimate is missing or old.
  void Probe(Time now) RECKV_NEEDS_LOCK;
  LinkCost Cost(size_t tier, Time now) const RECKV_NEEDS_LOCK;
  // Whether reads are being held back by a limit, which is no sign of trouble.
  bool IsPacing(Time now) const RECKV_NEEDS_LOCK { return paced_until_ && now <= *paced_until_; }

  // Starts the reads that may start, and fails the fetches that have timed out.
  void Advance(Time now) RECKV_NEEDS_LOCK;
  Duration NextWakeup(Time now) const RECKV_NEEDS_LOCK;

  // Whether requests that hang are keeping every host page from coming free.
  bool host_is_stuck() const RECKV_NEEDS_LOCK { return host_is_stuck_; }

 private:
  struct PendingRead {
    FetchPtr fetch;
    std::shared_ptr<StepReads> step;  // A read in the background has no step.
    int first_layer;
    int end_layer;
    Watchdog::Ticket ticket;
    Duration started_at;  // When the read started, by Context::awake.
  };
  // The reading side of one link. Its times are by Context::awake.
  struct LinkReads {
    Link* link;
    size_t tier;
    int layers_per_read;
    ReadQueue queue = {};
    std::list<PendingRead> in_flight = {};  // The oldest read comes first.
    uint64_t unrequested_bytes = 0;         // The bytes that steps want and no read covers yet.
    Duration heard_at{};                    // When a read last ended.
    Duration reported_at{};                 // When the link's silence was last reported.
  };

  FetchPtr NewFetch(Location from) RECKV_NEEDS_LOCK;
  FetchPtr FindOrStart(Location from, const BlockInfo& block, Standing standing) RECKV_NEEDS_LOCK;
  void ReadInBackground(const FetchPtr& fetch) RECKV_NEEDS_LOCK;
  void Publish(const Fetch& fetch) RECKV_NEEDS_LOCK;
  uint64_t UnrequestedBytes(const Fetch& fetch) const;
  void End(Fetch& fetch, LoadError error) RECKV_NEEDS_LOCK;
  void FailLink(LinkReads& reads) RECKV_NEEDS_LOCK;
  bool MayReadAhead(const LinkReads& reads) const RECKV_NEEDS_LOCK;
  bool HasRoom(const LinkReads& reads, const Fetch& next) const RECKV_NEEDS_LOCK;
  bool StartRead(LinkReads& reads, Time now) RECKV_NEEDS_LOCK;
  void ReadEnded(std::list<PendingRead>::iterator read, bool whole) RECKV_NEEDS_LOCK;
  void WatchLink(LinkReads& reads) RECKV_NEEDS_LOCK;
  void WatchHostPages() RECKV_NEEDS_LOCK;
  double DelaySeconds(const LinkReads& reads, Time now) const RECKV_NEEDS_LOCK;

  Context& context_;
  Tiers& tiers_;
  const Duration timeout_;
  std::vector<ReadLimit> limits_;  // The limit on reads of each tier, indexed by tier.
  std::deque<LinkReads> by_link_;
  size_t next_link_ = 0;  // The links take turns at a free host page, and at a read limit.
  std::optional<Time> paced_until_;  // When a read that a limit has held back may start.
  bool host_is_stuck_ = false;
  uint64_t host_releases_ = 0;
  Duration pages_moved_at_{};  // When a host page was last free, or released, or read into.
  std::list<FetchPtr> open_;
  absl::flat_hash_map<BlockKey, Fetch*, BlockKeyHash> fetches_;  // The fetches that may be joined.
  std::vector<FetchPtr> changed_;
  PendingOperations prefetches_;
};

}  // namespace reckv
