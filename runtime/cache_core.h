// What a KvCache and its steps share: the state, its one lock, and the transfer thread.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "reckv/kv_cache.h"
#include "runtime/block_keys.h"
#include "runtime/platform.h"

namespace reckv {

class Ledger;
struct CacheState;
struct Chore;

class CacheCore {
 public:
  static Result<KvCache> Open(const Options& options, const KvLayout& layout, Platform platform);
  static CacheCore& Of(const KvCache& cache) { return *cache.core_; }

  CacheCore(const Options& options, Platform platform, std::unique_ptr<CacheState> state);
  // Gives queued write-backs a moment, then stops.
  ~CacheCore();
  CacheCore(const CacheCore&) = delete;
  CacheCore& operator=(const CacheCore&) = delete;

  const Options& options() const { return options_; }
  // Its model_version is the one in the keys.
  const KvLayout& layout() const { return shape_.layout; }
  const std::string& device_name() const { return platform_.device_name; }

  // For a request that had to run without the cache, so that the statistics still add up.
  void CountUncached(uint64_t history_tokens, Duration latency) ABSL_LOCKS_EXCLUDED(mutex_);

  // Where each whole block of `history` is at this moment. Holds, moves and counts nothing.
  struct Presence {
    bool on_gpu = false;
    bool below = false;  // In host memory or on an SSD.
  };
  std::vector<Presence> Peek(const History& history) ABSL_LOCKS_EXCLUDED(mutex_);

  // Waits for the write-backs that are queued. Unlike Flush, it adds none and syncs nothing.
  void DrainWriteBacks() ABSL_LOCKS_EXCLUDED(mutex_);

  // As in KvCache.
  void Prefetch(const History& history) ABSL_LOCKS_EXCLUDED(mutex_);
  Status Evict(Tier tier, std::optional<UserId> user) ABSL_LOCKS_EXCLUDED(mutex_);
  Status Forget(UserId user) ABSL_LOCKS_EXCLUDED(mutex_);
  Status Flush() ABSL_LOCKS_EXCLUDED(mutex_);
  CacheStats Stats() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  friend class StepState;

  Duration Pump() ABSL_LOCKS_EXCLUDED(mutex_);
  void Wake() { platform_.scheduler->doorbell()->Ring(); }
  // Tells waiters, and the transfer thread if it has work, that pages have changed hands.
  void Announce() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Time Now() { return platform_.scheduler->Now(); }
  // Sleeps until something changes. False, without sleeping, once `deadline` has passed.
  bool Await(Time deadline) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // These give up when they see no progress for `patience_`, and in any case at `deadline`.
  bool AwaitLedger(const Ledger& ledger, Time deadline) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool AwaitWriteBacks(Tier down_to, Time deadline) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Status AwaitChores(const std::vector<std::shared_ptr<Chore>>& chores)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // A removal must also have reached the folders that never opened.
  Status AwaitRemoval(const std::vector<std::shared_ptr<Chore>>& chores)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Lets go of the lock while it waits for the network.
  Status SweepRemote(UserId user) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Options options_;
  const Platform platform_;
  const PoolShape shape_;
  const BlockKeys keys_;
  const Duration patience_;

  Mutex removal_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);  // One Evict or Forget at a time.
  Mutex mutex_;
  CondVar changed_;
  std::unique_ptr<CacheState> state_ ABSL_PT_GUARDED_BY(mutex_);
};

}  // namespace reckv
