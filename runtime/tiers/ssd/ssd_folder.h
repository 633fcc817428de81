#pragma once

#include <array>
#include <deque>
#include <vector>

#include "runtime/tiers/lower_tier.h"
#include "storage/ssd/block_store.h"

namespace reckv {

// One folder of the SSD tier, behind one link. A folder that keeps failing is taken out of service,
// and tried again later.
struct SsdFolder {
  SsdFolder(Context& cache, Link& its_link, BlockStore opened);

  // Counts a request that ended, or with ETIMEDOUT one that should have, for or against the folder.
  void NoteIo(IoOp op, int error) RECKV_NEEDS_LOCK;
  void Poll(Time now) RECKV_NEEDS_LOCK;
  void Submit() RECKV_NEEDS_LOCK;

  Context& context;
  Link& link;
  BlockStore store;
  // What each slot's bytes are. Where they have an owner, listed or not, the index names them.
  std::vector<SlotState> states;
  // The slots whose state may be wrong, because a power cut may have lost a write to them or to
  // their records. They are served, since reads are verified, but Forget must look inside.
  std::vector<bool> in_doubt;
  SlotId next_slot{};  // The slot after the one that was last given to a write.

 private:
  static constexpr Duration kFirstBackoff = std::chrono::seconds(2);

  // Reads and writes are counted apart, so that one kind's success cannot hide the other's failure.
  std::array<int, 2> failures_in_a_row_ = {};
  Duration backoff_ = kFirstBackoff;
  Time retry_at_;
  bool submitting_ = false;  // A worker is handing requests to the kernel.
};

// A record's sequence number ends in its block's version, so that Retire finds it after a restart.
constexpr uint64_t SequenceAfter(uint64_t last, VersionTag version) {
  return ((last >> kVersionTagBits) + 1) << kVersionTagBits | version;
}

// Fills the indexes of freshly opened folders from their records, oldest block first, so that the
// eviction order survives a restart too. Leaves out the blocks of histories under the reuse floor.
// Gives the sequence number of the newest block.
Result<uint64_t> RecoverBlocks(std::deque<SsdFolder>& folders) RECKV_NEEDS_LOCK;

}  // namespace reckv
