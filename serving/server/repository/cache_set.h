// The server's caches: one for each shape of model, shared by every model and version of that
// shape.
#pragma once

#include <atomic>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "base/time.h"
#include "reckv/kv_cache.h"
#include "serving/server/repository/shape_folders.h"
#include "storage/ssd/folder_lock.h"

namespace reckv::serving {

// What the metrics say of --forget-file.
struct ForgetGauges {
  uint64_t listed_users = 0;
  uint64_t pending_users = 0;
  uint64_t errors = 0;
};

// One thread calls Holds, Divide and Share. Any thread may call the rest.
class CacheSet {
 public:
  explicit CacheSet(Options options) : options_(std::move(options)) {}

  // Whether there is a cache for each shape of `layouts`, and for no other.
  bool Holds(std::span<const KvLayout> layouts) const;
  // Closes every cache, whose shared handles must all be gone, and opens one for each shape of
  // `layouts`, with an equal part of each size in the options. A shape that stays keeps the SSD
  // blocks that fit its part. After a failure there is no cache.
  Status Divide(std::span<const KvLayout> layouts);
  // Gives nothing if there is no cache of that shape.
  std::optional<KvCache> Share(const KvLayout& layout) const;

  // As KvCache::ForgetUsers. It reaches the folders and the store even if there is no cache.
  Status Forget(std::span<const UserId> users, std::span<uint64_t> erased_blocks);
  // The stages of staged_forget.h, for every cache and for any that opens later. These four wait
  // for no Forget, no Scrub and no cache that is opening.
  Status Drop(std::span<const UserId> users);
  Status Withhold(std::vector<UserId> users);
  Status AllowRemoteWrites(Time until);
  Status AwaitRemoteWrites();
  // Covers all who have been dropped since it last succeeded, even if there is no cache.
  Status Scrub();
  // Rises after each Divide.
  uint64_t openings() const { return openings_; }

  Status Flush();
  // Whether a cache has found a server of the remote store out of service.
  bool StoreIsDown() const;
  void ShowForgetFile(const ForgetGauges& gauges);
  // With several caches, each sample has the label `cache`.
  std::string PrometheusText() const;

 private:
  struct Entry {
    Shape shape;
    KvCache cache;
  };
  // The folders of one shape, of which each disk has one.
  struct Folders {
    const Shape* shape;
    std::vector<std::string> paths;
    uint64_t held_bytes = 0;
  };

  Result<std::vector<Shape>> ShapesOf(std::span<const KvLayout> layouts) const;
  Result<std::vector<Folders>> Arrange(const Options& part, std::span<const Shape> shapes)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(change_mutex_);
  Result<std::vector<Entry>> Open(std::span<const Shape> shapes)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(change_mutex_);
  // Closes the caches, and puts `entries` in their place.
  Status Replace(std::vector<Entry> entries) ABSL_EXCLUSIVE_LOCKS_REQUIRED(change_mutex_);
  // They stay open while the caller holds change_mutex_ or hiding_mutex_.
  std::vector<KvCache*> Caches();
  // Asks every cache, whatever the ones before it answer, and gives the last failure.
  Status OnEachCache(absl::FunctionRef<Status(KvCache&)> call);
  std::string CachesText() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Options options_;
  Mutex change_mutex_;  // No cache opens or closes during a Forget.
  // While the caches are in subfolders, these keep other processes out of the folders themselves.
  std::vector<FolderLock> roots_ ABSL_GUARDED_BY(change_mutex_);
  Status unreached_ ABSL_GUARDED_BY(change_mutex_);  // Why a folder may hold blocks of no cache.
  std::atomic<uint64_t> openings_ = 0;
  Mutex hiding_mutex_ ABSL_ACQUIRED_AFTER(change_mutex_);
  std::vector<UserId> dropped_ ABSL_GUARDED_BY(hiding_mutex_);
  std::vector<UserId> withheld_ ABSL_GUARDED_BY(hiding_mutex_);
  Time writable_until_ ABSL_GUARDED_BY(hiding_mutex_) = Time::max();
  mutable Mutex mutex_ ABSL_ACQUIRED_AFTER(hiding_mutex_);
  std::vector<Entry> entries_ ABSL_GUARDED_BY(mutex_);
  std::optional<ForgetGauges> forget_gauges_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace reckv::serving
