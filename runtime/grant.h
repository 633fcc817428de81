// How long a step waits for its pages: docs/architecture.md, "Waiting for room".
#pragma once

#include <span>

#include "runtime/cache_state.h"

namespace reckv {

// Below this, lateness is the operating system's scheduling and not a disk's.
inline constexpr double kMinLatenessSeconds = 2e-3;

// Asks the shared tiers about the blocks that this machine lacks, waits for room if that pays, and
// leases the batch's pages. After a failure it holds nothing.
Status GrantPages(CacheState& cache, Reservation& batch,
                  const BeginOptions& options) RECKV_MAY_YIELD;

// Leases fresh pages in place of those that a replan has given up.
Status ReplacePages(CacheState& cache, Reservation& batch, std::span<const size_t> pages,
                    const BeginOptions& options) RECKV_MAY_YIELD;

}  // namespace reckv
