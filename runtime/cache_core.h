// What a KvCache and its steps share: the state, its one lock, and the threads.
#pragma once

#include <memory>
#include <vector>

#include "base/mutex.h"
#include "reckv/kv_cache.h"
#include "runtime/cache_lock.h"
#include "runtime/index/block_keys.h"
#include "runtime/platform.h"

namespace reckv {

struct CacheState;

class CacheCore {
 public:
  // For tests and benchmarks, which may replace parts of the platform.
  static Result<KvCache> Open(const Options& options, const KvLayout& layout, Platform platform);
  static CacheCore& Of(const KvCache& cache) { return *cache.core_; }

  // Gives queued write-backs a moment, then stops.
  ~CacheCore();
  CacheCore(const CacheCore&) = delete;
  CacheCore& operator=(const CacheCore&) = delete;

  // Waits for the write-backs that are queued. Unlike Flush, it adds none and syncs nothing.
  void DrainWriteBacks();

 private:
  friend class KvCache;
  friend class StagedForget;
  friend class StepState;

  CacheCore(Options options, PoolShape shape, Platform platform);
  Status Start();
  Duration RunRound();
  void Drain();
  std::shared_ptr<const BlockNames> NamesFor(const KvLayout& layout) const;
  bool InForkedChild() const;
  Time Now() const { return platform_.scheduler->Now(); }

  const Options options_;
  const Platform platform_;
  const PoolShape shape_;
  const int process_;
  std::vector<int> gpu_nodes_;  // The NUMA node of each device. It is fixed once the cache is open.

  Mutex removal_mutex_;  // Calls that erase in lower tiers take this first, one at a time.
  CacheLock lock_;
  std::unique_ptr<CacheState> state_ ABSL_PT_GUARDED_BY(cache_lock);
};

}  // namespace reckv
