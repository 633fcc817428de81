// KvCache's calls that wait for transfers. Each runs on its caller's thread with the cache's lock
// held, and lets go of it whenever it waits or has searched for a while.
#pragma once

#include <optional>
#include <span>

#include "runtime/cache_state.h"

namespace reckv {

// Waits for the write-backs that are queued, down to the host or through all tiers. False if they
// stop making progress, or at `deadline`.
bool AwaitWriteBacks(CacheState& cache, bool below_host, Time deadline = Time::max());
// Waits until the steps that have been committed have published their blocks. False if a device
// hangs.
bool AwaitCommits(CacheState& cache);

Status FlushCache(CacheState& cache);
// Only one at a time, unless it evicts from memory. Call AwaitWriteBacks before evicting.
Status EvictBlocks(CacheState& cache, Tier tier, std::optional<UserId> user);
Status ForgetBlocks(CacheState& cache, std::span<const UserId> users, ErasedBlocks& erased);

}  // namespace reckv
