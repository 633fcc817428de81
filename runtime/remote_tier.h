// The remote store, and what this cache last heard it to hold. Others write to the store and it
// evicts as it likes, so a step asks again before it relies on the index. Used under the cache's
// lock, and none of it but Erase waits for the network.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "reckv/kv_cache.h"
#include "runtime/scheduler.h"
#include "runtime/tier_index.h"
#include "storage/remote_store.h"

namespace reckv {

class RemoteTier {
 public:
  using Callback = std::function<void(RemoteOutcome)>;

  // Borrows the last two. The index has room for so many `entries`.
  RemoteTier(std::unique_ptr<RemoteStore> store, Duration expiry, const ImageLayout& image,
             uint32_t entries, Scheduler& clock, CacheStats& stats);

  RemoteStore& store() { return *store_; }
  // A slot holds no bytes: it only names a block, so that a fetch can tell if it is still wanted.
  TierIndex& index() { return index_; }

  // Only notes the request. `done` runs inside a later Poll, and may add more.
  void Add(RemoteRequest request, Callback done);
  // Reads a block's header, and lists or unlists the block accordingly. kDone if it is there.
  void Look(const BlockKey& key, RemoteRequest::Queue queue, Callback done);
  // Hands the noted requests to the store in one batch.
  void Submit();
  // Runs the callbacks of what has ended, and says whether there were any.
  bool Poll();

  void List(const BlockInfo& info);
  void Unlist(const BlockKey& key);
  // Whether the store held the block so lately that it is not worth offering again.
  bool HeldLately(const BlockKey& key, Time now) const;

  // From Hide until Unhide, nothing of `user` is listed, nor later on the word of an answer from
  // that time. One user at a time.
  void Hide(UserId user);
  void Unhide();
  // Removes every value that `user` wrote, through any cache. Call it without the lock.
  Status Erase(UserId user) const;

 private:
  const ImageLayout image_;
  const Duration trust_;
  Scheduler& clock_;
  CacheStats& stats_;
  TierIndex index_;
  std::vector<Time> heard_at_;  // By slot.
  Time last_outage_ = Time::min();
  uint64_t outages_ = 0;
  std::optional<UserId> hidden_;
  uint64_t erasures_ = 0;

  absl::flat_hash_map<uint64_t, Callback> pending_;  // By tag.
  uint64_t last_tag_ = 0;
  std::vector<RemoteRequest> unsubmitted_;
  std::vector<RemoteCompletion> completions_;
  // Last, so that it has stopped before the callbacks free the memory that it uses.
  const std::unique_ptr<RemoteStore> store_;
};

}  // namespace reckv
