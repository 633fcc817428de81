// Brings blocks from below the host tier into host pages, a few layers at a time, and verifies each
// layer. A tier adds only its way of reading bytes, and of telling when it is unwell.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "runtime/ledger.h"
#include "runtime/link_meter.h"
#include "runtime/restore_planner.h"
#include "runtime/stage.h"
#include "runtime/tiers.h"

namespace reckv {

class Fetcher;

// One block on its way to the host. Each read in flight shares it, so an abandoned fetch keeps its
// host page out of use until nothing can write there any more.
struct Fetch {
  Fetcher* fetcher = nullptr;
  size_t lane = 0;
  Lease slot;
  Lease page;  // On the host. Empty until the first read.
  int layers_verified = 0;
  bool failed = false;

  // The rest is the fetcher's own.
  int waiters = 0;
  std::optional<uint64_t> prefetch;  // Its number in the ledger, while a prefetch wants it.
  bool probe = false;                // Read only to time the link.
  bool urgent = false;               // A step has asked for it.
  bool ended = false;
  int layers_requested = 0;
  int reads_in_flight = 0;
  std::vector<bool> arrived;  // By layer.
  bool unchecked = false;     // More has arrived since its last check.
};

using FetchPtr = std::shared_ptr<Fetch>;

// A lane is one link with its own index: an SSD folder, or the remote store.
class Fetcher : public Stage {
 public:
  // Starts or joins the fetch of a block. Each call is matched by one Leave.
  FetchPtr Demand(size_t lane, SlotId slot);
  void Leave(Fetch& fetch);
  // Fails a fetch that waits for its link, so that no later step joins it.
  virtual void GiveUpIfHung(Fetch& fetch);
  // False if too many prefetches are under way already.
  bool Prefetch(size_t lane, SlotId slot);
  // Fails every fetch.
  void Abandon();

  const Ledger& prefetches() const { return prefetches_; }
  // Whether a step is waiting for this lane, so that writes should hold back.
  bool HasUrgentWork(size_t lane) const { return lanes_[lane].urgent_fetches > 0; }

  bool Prepare(Time now) final;
  void Run() final;
  void Finish(Time now) final;

 protected:
  struct Pace {
    uint64_t min_read_bytes;
    int max_reads_in_flight;  // In one lane.
  };
  struct Lane {
    TierIndex* index;
    LinkMeter meter;
    // Urgent fetches take turns, which reads layer 0 of every block before layer 1 of any.
    std::deque<FetchPtr> fresh;
    std::deque<FetchPtr> started;
    std::deque<FetchPtr> background;  // Each is one read.
    int reads_in_flight = 0;
    int urgent_fetches = 0;     // That have not ended,
    uint64_t urgent_bytes = 0;  // and what they have yet to request.
  };
  using ReadDone = std::function<void(bool whole)>;

  Fetcher(Tiers& tiers, Pace pace);
  void AddLane(TierIndex& index, LinkMeter guess) { lanes_.push_back({&index, guess}); }

  // Reads bytes [begin, end) of the block's image into its host page. Calls `done` later.
  virtual void Read(const Fetch& fetch, uint64_t begin, uint64_t end, ReadDone done) = 0;
  // At the start of each round.
  virtual void Watch(Time /*now*/) {}
  virtual bool MayRead(uint64_t /*bytes*/, Time /*now*/) { return true; }
  virtual bool MayReadAhead() const { return true; }
  // A layer has failed its checksum.
  virtual void NoteDamage(const Fetch& /*fetch*/) {}

  // If the lane's estimate is missing or old, reads a little that nobody waits for.
  void ProbeLane(size_t lane, Time now);
  void FailLane(size_t lane);
  // How long a new read would wait for its first byte.
  static double DelaySeconds(const Lane& lane, Time now);
  const std::vector<Lane>& lanes() const { return lanes_; }
  int layers_per_read() const { return layers_per_read_; }

  Tiers& tiers_;
  Ledger prefetches_;

 private:
  struct Check {
    FetchPtr fetch;
    BlockKey key;
    const std::byte* image;
    int layer;  // Run advances it to `end`, or to the first bad layer.
    int end;
  };

  FetchPtr NewFetch(size_t lane, SlotId slot);
  FetchPtr FindOrStart(size_t lane, SlotId slot);
  uint64_t UnrequestedBytes(const Fetch& fetch) const;
  void End(Fetch& fetch, bool failed);
  std::deque<FetchPtr>* NextTurn(Lane& lane);
  bool StartRead(Lane& lane, Time now);
  void ReadEnded(const FetchPtr& fetch, int first_layer, int end_layer, bool whole);

  const int layers_per_read_;
  const int max_reads_in_flight_;
  std::vector<Lane> lanes_;
  absl::flat_hash_map<BlockKey, FetchPtr, BlockKeyHash> fetches_;
  bool has_stale_turns_ = false;
  std::vector<FetchPtr> unchecked_;
  std::vector<Check> checks_;
};

}  // namespace reckv
