#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "runtime/index/tier_index.h"
#include "runtime/pending_operations.h"

namespace reckv {

// The blocks of one tier that wait to be written to the next. Only the head of the queue is leased,
// a share of the tier at most; a block behind it is skipped if it is evicted before its turn. So
// the queue never outgrows the tier, and never keeps requests from the rest of it.
//
// Spare blocks wait apart, without leases, and join the queue only while it is short.
class WriteQueue {
 public:
  struct Entry {
    Lease source;
    uint64_t serial;
  };

  // Adds the blocks that it skips to `skipped`. Leases up to one slot in `one_in`.
  WriteQueue(TierIndex& tier, uint64_t& skipped, uint32_t one_in);

  const PendingOperations& pending() const { return pending_; }
  bool has_waiting() const { return !leased_.empty() || !unleased_.empty(); }
  // Whether so many more blocks would all be leased, and so certain of their turn.
  bool HasRoomFor(size_t blocks) const { return pending_.size() + blocks <= lease_limit_; }

  // Queues a listed block, unless it is queued or being written already.
  void Offer(SlotId slot);
  // The same for a spare block.
  void Defer(SlotId slot);
  size_t deferred() const { return deferred_.size(); }
  // Queues the first of the deferred blocks, if it is still there. False if none was deferred.
  bool AdmitDeferred();
  // The next block, if the limit on leases allows one. Give it back through Done.
  std::optional<Entry> Take();
  // Undoes the latest Take that has not been undone.
  void PutBack(Entry entry) { leased_.push_front(std::move(entry)); }
  // The next tier is stuck, and this one must not be: ends the leases of the blocks that wait, and
  // takes no more in advance until the queue has drained.
  void Stall();
  void Done(Entry entry);

 private:
  struct Waiting {
    SlotId slot;
    uint64_t serial;
  };

  void Enqueue(SlotId slot);
  void AdmitWhileShort();
  void LeaseHead(size_t blocks);

  TierIndex& tier_;
  uint64_t& skipped_;
  const size_t lease_limit_;
  std::deque<Entry> leased_;
  std::deque<Waiting> unleased_;
  std::vector<uint64_t> offered_;  // For each slot, key.low of the block offered, or 0.
  std::deque<SlotId> deferred_;
  std::vector<uint64_t> deferred_keys_;  // As `offered_`, for the slots in `deferred_`.
  PendingOperations pending_;
  bool stalled_ = false;
};

}  // namespace reckv
