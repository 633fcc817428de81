// What a KvCache and its steps share: the state, its one lock, and the threads.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "reckv/kv_cache.h"
#include "runtime/cache_lock.h"
#include "runtime/index/block_keys.h"
#include "runtime/platform.h"

namespace reckv {

struct CacheState;
class ErasedBlocks;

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
  void DrainWriteBacks() ABSL_LOCKS_EXCLUDED(lock_);

  std::shared_ptr<const BlockNames> NamesFor(const KvLayout& layout) const;
  // Fails if blocks of `layout` would not have this cache's bytes.
  Status CheckSameShape(const KvLayout& layout) const;

  const Options& options() const { return options_; }

  // As in KvCache.
  const KvLayout& layout() const { return shape_.layout; }
  const std::string& device_name() const { return platform_.device_name; }
  OffloadCodec codec() const { return shape_.codec; }
  void Prefetch(const BlockKeys& keys, const History& history) ABSL_LOCKS_EXCLUDED(lock_);
  std::vector<BlockPresence> Peek(const BlockKeys& keys, const History& history)
      ABSL_LOCKS_EXCLUDED(lock_);
  Status Evict(Tier tier, std::optional<UserId> user) ABSL_LOCKS_EXCLUDED(lock_);
  Status Forget(std::span<const UserId> users, ErasedBlocks& erased) ABSL_LOCKS_EXCLUDED(lock_);
  Status Flush() ABSL_LOCKS_EXCLUDED(lock_);
  CacheStats Stats() ABSL_LOCKS_EXCLUDED(lock_);
  void RecordUncached(uint64_t history_tokens, Duration latency) ABSL_LOCKS_EXCLUDED(lock_);
  void Count(uint64_t CacheStats::*counter, uint64_t amount) ABSL_LOCKS_EXCLUDED(lock_);
  // The history's user, and the owners of its blocks as far as this machine has heard of them.
  std::vector<UserId> WritersOf(const BlockKeys& keys, const History& history)
      ABSL_LOCKS_EXCLUDED(lock_);

 private:
  friend class StepState;

  CacheCore(Options options, PoolShape shape, Platform platform);
  Status Start() ABSL_LOCKS_EXCLUDED(lock_);
  Duration RunRound() ABSL_LOCKS_EXCLUDED(lock_);
  void Drain() ABSL_LOCKS_EXCLUDED(lock_);
  BlockPresence PresenceOf(const BlockKey& key) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  // Under a window, the first of a history's blocks that a step would read as things stand.
  size_t FirstBlockRead(const History& history, std::span<const BlockInfo> blocks)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  bool InForkedChild() const;
  Time Now() const { return platform_.scheduler->Now(); }

  const Options options_;
  const Platform platform_;
  const PoolShape shape_;
  const int process_;

  Mutex removal_mutex_ ABSL_ACQUIRED_BEFORE(lock_);  // One at a time may erase below.
  CacheLock lock_;
  std::unique_ptr<CacheState> state_ ABSL_PT_GUARDED_BY(lock_);
};

}  // namespace reckv
