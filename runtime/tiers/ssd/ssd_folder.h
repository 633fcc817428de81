#pragma once

#include <vector>

#include "runtime/tiers/lower_tier.h"
#include "runtime/tiers/ssd/folder_health.h"
#include "storage/ssd/block_store.h"

namespace reckv {

// One folder of the SSD tier, behind one link.
struct SsdFolder {
  SsdFolder(Context& cache, Link& its_link, BlockStore opened);

  // Counts a request that ended, or with ETIMEDOUT one that should have, for or against the folder.
  void NoteIo(IoOp op, int error);
  void Poll(Time now);
  void Submit();

  Context& context;
  Link& link;
  BlockStore store;
  // What each slot's bytes are. Where they have an owner, listed or not, the index names them.
  std::vector<SlotState> states;
  // The slots whose state may be wrong, because a power cut may have lost a write to them or to
  // their records. They are served, since reads are verified, but Forget must look inside.
  std::vector<bool> in_doubt;

 private:
  FolderHealth health_;
  bool submitting_ = false;  // A worker has the last batch.
};

}  // namespace reckv
