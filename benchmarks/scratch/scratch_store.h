#pragma once

#include <memory>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "base/mutex.h"
#include "storage/remote_store.h"

namespace reckv::bench {

// A benchmark's share of a store that a service may use too. It notes each key that it writes, and
// erases by those keys alone, so it never lists, reads or removes a value of anyone else's.
class ScratchStore final : public RemoteStore {
 public:
  ScratchStore(std::unique_ptr<RemoteStore> store, const RemoteSetup& setup)
      : expiry_(setup.expiry), doorbell_(setup.doorbell), store_(std::move(store)) {}

  // Erases all that it has written, and refuses later writes. Only the first call does anything.
  Status Close();

  void Submit(std::span<const RemoteRequest> requests) override;
  void Reap(std::vector<RemoteCompletion>& completions) override;
  bool Reaches(const BlockKey& key) const override { return store_->Reaches(key); }
  bool Accepts(const BlockKey& key) const override { return store_->Accepts(key); }
  void ReportTimeout(const BlockKey& key) override { store_->ReportTimeout(key); }
  size_t nodes_down() const override { return store_->nodes_down(); }
  uint64_t outages() const override { return store_->outages(); }
  Status EraseIf(size_t head_bytes, const HeadTest& doomed) override;

 private:
  std::vector<BlockKey> WrittenKeys() ABSL_LOCKS_EXCLUDED(mutex_);
  Status Erase(std::vector<BlockKey> keys) ABSL_EXCLUSIVE_LOCKS_REQUIRED(erase_mutex_);
  // Sends requests behind the writes that are under way, and waits for the outcome of each.
  std::vector<RemoteOutcome> Run(std::vector<RemoteRequest> requests)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(erase_mutex_);
  void SortCompletions() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::chrono::seconds expiry_;
  const std::shared_ptr<Doorbell> doorbell_;
  Mutex erase_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);
  Mutex mutex_;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  absl::flat_hash_set<BlockKey, BlockKeyHash> written_ ABSL_GUARDED_BY(mutex_);
  std::vector<RemoteCompletion> for_cache_ ABSL_GUARDED_BY(mutex_);
  std::vector<RemoteCompletion> for_run_ ABSL_GUARDED_BY(mutex_);
  const std::unique_ptr<RemoteStore> store_;
};

}  // namespace reckv::bench
