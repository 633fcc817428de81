// How long a step waits for its pages: docs/internals/architecture.md, "Waiting for room".
#pragma once

#include <span>

#include "runtime/cache_state.h"

namespace reckv {

// Lateness of up to this is the operating system's scheduling, if it is a thread that is late.
inline constexpr double kSchedulingSeconds = 2e-3;

// The least that a batch waits before it gives up on anything: half of its uncached time, but at
// least what waking a few threads takes, and at most kSchedulingSeconds.
double LeastWaitSeconds(const Reservation& batch, const ComputeCost& cost);

// Asks the shared tiers about the blocks that this machine lacks, waits for room if that pays, and
// leases the batch's pages. After a failure it holds nothing.
Status GrantPages(CacheState& cache, Reservation& batch,
                  const BeginOptions& options) RECKV_MAY_YIELD;

// Leases fresh pages in place of those that a replan has given up.
Status ReplacePages(CacheState& cache, Reservation& batch, std::span<const size_t> pages,
                    const BeginOptions& options) RECKV_MAY_YIELD;

}  // namespace reckv
