// The disk work behind Flush, Evict, Forget and closing.
#pragma once

#include <span>

#include "runtime/tiers/ssd/ssd_folder.h"

namespace reckv {

// Reads every slot that is in doubt. One that may hold the bytes of someone whom its record does
// not name is dropped and becomes kMixed, which any Forget erases. The others are no longer in
// doubt. Notes the blocks of `owners` that it finds under another's name.
Status CheckSlotsInDoubt(std::span<SsdFolder* const> folders, const Owners& owners,
                         ErasedBlocks& erased) RECKV_MAY_YIELD;

// Each of the calls below fails if a folder is out of service, fails a write, or does not answer.
Status SyncFolders(std::span<SsdFolder* const> folders) RECKV_MAY_YIELD;
// Syncs folders that will get no more writes, and then records that they were closed.
Status StampFolders(std::span<SsdFolder* const> folders) RECKV_MAY_YIELD;
// Drops the owners' blocks, and keeps them from coming back at the next open.
Status UnlistBlocks(std::span<SsdFolder* const> folders, const Owners& owners) RECKV_MAY_YIELD;
// Overwrites every slot that is not listed and may hold their bytes, once nobody is reading it.
Status EraseBlocks(std::span<SsdFolder* const> folders, const Owners& owners,
                   ErasedBlocks& erased) RECKV_MAY_YIELD;

}  // namespace reckv
