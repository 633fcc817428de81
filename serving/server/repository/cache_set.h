// The server's caches: one for each shape of model, shared by every model and version of that
// shape.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "reckv/kv_cache.h"
#include "serving/server/repository/shape_folders.h"
#include "storage/ssd/folder_lock.h"

namespace reckv::serving {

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
  Status Flush();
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
  std::vector<KvCache*> Caches() ABSL_EXCLUSIVE_LOCKS_REQUIRED(change_mutex_);

  const Options options_;
  Mutex change_mutex_;  // No cache opens or closes during a Forget.
  // While the caches are in subfolders, these keep other processes out of the folders themselves.
  std::vector<FolderLock> roots_ ABSL_GUARDED_BY(change_mutex_);
  Status unreached_ ABSL_GUARDED_BY(change_mutex_);  // Why a folder may hold blocks of no cache.
  mutable Mutex mutex_ ABSL_ACQUIRED_AFTER(change_mutex_);
  std::vector<Entry> entries_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace reckv::serving
