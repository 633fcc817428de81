// KvCache::Prefetch and PrefetchSpare, which bring stored blocks as far as the host tier.
#pragma once

#include <span>

#include "runtime/cache_state.h"

namespace reckv {

void StartPrefetches(CacheState& cache, const BlockKeys& keys, const History& history,
                     std::span<const BlockInfo> blocks, Use use) RECKV_MAY_YIELD;

}  // namespace reckv
