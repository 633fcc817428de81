// KvCache's calls that wait for transfers. Each runs on its caller's thread.
#pragma once

#include <optional>
#include <span>

#include "runtime/cache_state.h"

namespace reckv {

// Waits for the write-backs that are queued, down to the host or through all tiers. False if they
// stop making progress, or at `deadline`.
bool AwaitWriteBacks(CacheState& cache, bool below_host,
                     Time deadline = Time::max()) RECKV_MAY_YIELD;
// Waits until the steps that have been committed have published their blocks. False if a device
// hangs.
bool AwaitCommits(CacheState& cache) RECKV_MAY_YIELD;

Status FlushCache(CacheState& cache) RECKV_MAY_YIELD;
// Only one Forget, or eviction from the SSD, may run at a time. AwaitWriteBacks precedes evicting.
Status EvictBlocks(CacheState& cache, Tier tier, std::optional<UserId> user) RECKV_MAY_YIELD;
Status ForgetBlocks(CacheState& cache, std::span<const UserId> users,
                    ErasedBlocks& erased) RECKV_MAY_YIELD;
// These two are ForgetBlocks in stages, without the shared tiers. The first may run at any time,
// and the second counts as a Forget.
void DropBlocks(CacheState& cache, std::span<const UserId> users) RECKV_MAY_YIELD;
Status ScrubBlocks(CacheState& cache, const Owners& owners) RECKV_MAY_YIELD;

}  // namespace reckv
