#pragma once

#include <span>

#include "runtime/tiers/ssd/ssd_folder.h"

namespace reckv {

// Reads every slot that is in doubt. One that may hold the bytes of someone whom its record does
// not name is dropped and becomes kMixed, which any Forget erases. The others are no longer in
// doubt. Notes the blocks of `owners` that it finds under another's name.
Status CheckSlotsInDoubt(std::span<SsdFolder* const> folders, const Owners& owners,
                         ErasedBlocks& erased);

}  // namespace reckv
