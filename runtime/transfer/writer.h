// The one write-back loop: seals host pages and writes them through to every lower tier that wants
// them, in the background, striped over each tier's links.
#pragma once

#include <deque>
#include <list>
#include <optional>
#include <vector>

#include "runtime/tiers/tiers.h"
#include "runtime/transfer/write_queue.h"

namespace reckv {

class Writer {
 public:
  Writer(Context& context, Tiers& tiers);

  // Whether a block's write-backs give way to others. During a Flush none does.
  bool IsSpare(Standing standing) const RECKV_NEEDS_LOCK { return standing.spare && !flushing(); }
  bool AnyWants(const BlockInfo& block, bool spare, Time now) const RECKV_NEEDS_LOCK;
  // Queues a listed host page for the tiers that want it. With `counts_refusals`, a tier that lacks
  // the block and has no budget for it counts that.
  void Offer(SlotId page, bool counts_refusals, Time now) RECKV_NEEDS_LOCK;
  // Whether so many more blocks would be certain of their turn in every tier that is in service.
  bool HasRoomFor(size_t blocks) const RECKV_NEEDS_LOCK;

  WriteQueue& queue(size_t tier) RECKV_NEEDS_LOCK { return destinations_[tier].queue; }
  // Writes that a tier which is not shared has failed, or left unanswered.
  uint64_t failed_writes() const RECKV_NEEDS_LOCK { return failed_writes_; }
  // While a Flush waits, the tiers are given more writes at once. Flushes may overlap.
  void BeginFlush() RECKV_NEEDS_LOCK { ++flushes_; }
  void EndFlush() RECKV_NEEDS_LOCK { --flushes_; }
  bool flushing() const RECKV_NEEDS_LOCK { return flushes_ > 0; }
  // Keeps any further write from starting.
  void Close() RECKV_NEEDS_LOCK { closed_ = true; }
  // Whether any write has started, and has neither ended nor been given up.
  bool HasWritesUnderWay() const RECKV_NEEDS_LOCK;

  void Advance() RECKV_NEEDS_LOCK;
  Duration NextWakeup() const RECKV_NEEDS_LOCK;

 private:
  struct PendingWrite {
    std::optional<WriteQueue::Entry> entry;  // The entry goes once the write is given up.
    Lease page;  // The page stays leased for as long as the tier may read it.
    Link* link;
    Watchdog::Ticket ticket;
    Duration reported_at;  // When the write began or was last reported silent, by Context::awake.
  };
  struct Destination {
    Destination(LowerTier& its_tier, TierIndex& host, uint64_t& skipped)
        : tier(its_tier),
          queue(host, skipped, tier.traits().host_slots_per_lease),
          writes_by_link(tier.links().size()) {}

    LowerTier& tier;
    WriteQueue queue;
    // The pages sealed or being sealed, in the queue's order.
    std::deque<WriteQueue::Entry> staged;
    std::list<PendingWrite> writes;
    std::vector<int> writes_by_link;
    size_t next_link = 0;
    std::optional<Duration> stuck_since;  // By Context::awake.
  };
  struct Unsealed {
    Lease page;
    BlockInfo info;
    std::byte* image;
  };
  using SealJobs = std::list<std::vector<Unsealed>>;

  int DepthOf(const LowerTier& tier) const RECKV_NEEDS_LOCK;
  bool IsStuck(Destination& to) const RECKV_NEEDS_LOCK;
  void Stall(Destination& to) RECKV_NEEDS_LOCK;
  Link* NextLink(Destination& to) const RECKV_NEEDS_LOCK;
  void Stage(Destination& to, std::vector<Unsealed>& unsealed) RECKV_NEEDS_LOCK;
  bool StartWrites(Destination& to) RECKV_NEEDS_LOCK;
  void PostSealing(std::vector<Unsealed> pages) RECKV_NEEDS_LOCK;
  void WriteEnded(Destination& to, std::list<PendingWrite>::iterator write,
                  LowerTier::WriteOutcome outcome) RECKV_NEEDS_LOCK;
  void GiveUpOnHungWrites(Destination& to) RECKV_NEEDS_LOCK;
  void CountFailure(const Destination& to) RECKV_NEEDS_LOCK;

  Context& context_;
  Tiers& tiers_;
  std::deque<Destination> destinations_;  // One destination for each lower tier.
  SealJobs seal_jobs_;
  uint64_t failed_writes_ = 0;
  int flushes_ = 0;
  bool closed_ = false;
};

}  // namespace reckv
