// KvCache::ForgetUsers in stages, for the server, which must not wait for a slow disk or an absent
// store, and repeats only what has failed. Any thread may call each at any time.
//
// This header is not installed, and may change in any release.
#pragma once

#include <chrono>
#include <span>

#include "reckv/kv_cache.h"

namespace reckv {

// Drops the users' blocks from every tier on this machine, and does no I/O. No request that arrived
// before it returns will store another. Their bytes stay on disk, where the next cache to open the
// folder would serve them, until ScrubDroppedBlocks succeeds.
Status DropUsers(KvCache& cache, std::span<const UserId> users);
// Overwrites those bytes, in every folder that Forget covers. It keeps the blocks that the users
// have stored since, so a retry costs them nothing.
Status ScrubDroppedBlocks(KvCache& cache, std::span<const UserId> users);

// Until the next call, the cache takes no block of these users from the remote store. Call it
// before DropUsers, and again without them once the store is rid of their blocks.
Status WithholdRemoteBlocks(KvCache& cache, std::span<const UserId> users);
// Waits for the writes to the remote store that are under way, which may be of dropped blocks.
Status AwaitRemoteWrites(KvCache& cache);
// From `until` on, the cache skips its writes to the remote store. A later call may extend that.
Status AllowRemoteWrites(KvCache& cache, std::chrono::steady_clock::time_point until);

// For a cache that takes over from another, whose erasures it knows nothing of: no request that has
// arrived by now will store a block.
Status DistrustEarlierRequests(KvCache& cache);

}  // namespace reckv
