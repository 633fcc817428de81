#pragma once

#include <string>

#include "storage/redis/redis_cluster.h"
#include "storage/remote_store.h"

namespace reckv {

// The values to erase: those under `prefix` whose first `head_bytes` satisfy `matches`.
struct SweepTarget {
  std::string prefix;
  size_t head_bytes;
  const RemoteStore::HeadTest& matches;
};

// Implements RemoteStore::EraseIf by walking every master's keys, all masters at once. An index
// would be quicker, but the store could evict it and keep the values. Make one call at a time,
// since each takes a new connection to every master.
Status SweepRedis(RedisCluster& cluster, const SweepTarget& target);

}  // namespace reckv
