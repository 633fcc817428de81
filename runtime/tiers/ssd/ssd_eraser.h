// The writes behind Flush, Evict, Forget and closing: passes over some slots of each folder.
#pragma once

#include <span>

#include "runtime/tiers/ssd/ssd_folder.h"

namespace reckv {

// Each fails if a folder is out of service, fails a write, or leaves one unanswered.
Status SyncFolders(std::span<SsdFolder* const> folders);
// Syncs folders that will get no more writes, and then records that they were closed.
Status StampFolders(std::span<SsdFolder* const> folders);
// Drops the owners' blocks, and keeps them from coming back at the next open.
Status UnlistBlocks(std::span<SsdFolder* const> folders, const Owners& owners);
// Drops them, and overwrites every slot that may hold their bytes once nobody is reading it.
Status EraseBlocks(std::span<SsdFolder* const> folders, const Owners& owners, ErasedBlocks& erased);

}  // namespace reckv
