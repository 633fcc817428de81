#pragma once

#include <cerrno>
#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/units.h"
#include "storage/io/io_engine.h"

namespace reckv {

// The error of a read that met the end of its file.
inline constexpr int kEndOfFile = ENODATA;

// Receives 0 if every byte was moved, else an errno.
using IoCallback = std::function<void(int error)>;

// Makes every request end exactly once, whole or in an error: it ties each completion to its
// request, finishes short transfers and retries interrupted ones. Used by one thread
// at a time, but for SubmitBatch.
class IoQueue {
 public:
  // Disks gain nothing from larger reads.
  static constexpr size_t kMaxMergedBytes = 4 * kMiB;

  explicit IoQueue(std::unique_ptr<IoEngine> engine) : engine_(std::move(engine)) {}

  // Requests whose callback has not run yet.
  size_t pending() const { return pending_.size(); }

  // Only notes the request. `done` runs inside a later Poll, and may add more. The memory must
  // stay valid until then, even if nobody wants the result any more.
  void Add(IoRequest request, IoCallback done);
  // The same for a read that may go to the kernel as one with those noted just before and after it,
  // if they are its neighbours in the file. It still succeeds or fails by itself.
  void AddMergeable(IoRequest read, IoCallback done);
  // Hands the noted requests to the kernel in one batch.
  void Submit() {
    TakeBatch();
    SubmitBatch();
  }
  // The same in two halves, of which the second makes the system call. It may run on another thread
  // beside Add and Poll, and must end before the next TakeBatch. The first gives the batch's size.
  size_t TakeBatch();
  void SubmitBatch() { engine_->Submit(batch_); }
  // Runs the callbacks of what has ended, and says whether the engine had anything to report.
  bool Poll();

 private:
  struct Pending {
    IoRequest rest;
    IoCallback done;
    int retries = 0;
    bool mergeable = false;
  };
  struct MergedRead {
    std::vector<uint64_t> tags;  // The tags of its parts, in the file's order.
    std::vector<iovec> memory;
  };

  void Enqueue(Pending pending);
  // Takes the first request that is unsubmitted, and up to `most` - 1 that merge with it.
  IoRequest TakeMerged(size_t most);
  void Split(const MergedRead& read, int64_t result);
  void Continue(Pending pending, int64_t result);

  std::unique_ptr<IoEngine> engine_;
  absl::flat_hash_map<uint64_t, Pending> pending_;    // By tag. A tag is never used twice.
  absl::flat_hash_map<uint64_t, MergedRead> merged_;  // By a tag of their own.
  std::deque<IoRequest> unsubmitted_;
  uint64_t last_tag_ = 0;
  std::vector<IoRequest> batch_;
  std::vector<IoCompletion> completions_;
};

}  // namespace reckv
