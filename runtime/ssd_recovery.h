#pragma once

#include "runtime/tiers.h"

namespace reckv {

// Fills the indexes of freshly opened folders from their records, oldest block first, so that the
// eviction order survives a restart too. Leaves out the blocks of histories under the reuse floor.
Status RecoverSsdTier(int floor_tokens, Tiers& tiers);

}  // namespace reckv
