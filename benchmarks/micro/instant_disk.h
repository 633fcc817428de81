// A disk that costs no time and still gives valid bytes, so that only the cache's work is timed.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "base/mutex.h"
#include "storage/io/file.h"
#include "storage/io/io_engine.h"

namespace reckv::micro {

// A read whose destination already holds its bytes, from an earlier read, completes at once and
// moves nothing. Any other request is really done, within Submit, and adds to `real_requests`,
// which must outlive the engine. It suits a cache that only loads: bytes that the cache has changed
// since they were read would fail verification. Submit and Reap may run on different threads.
class InstantDisk final : public IoEngine {
 public:
  InstantDisk(const IoEngineSetup& setup, std::atomic<uint64_t>& real_requests)
      : doorbell_(setup.doorbell),
        memory_(setup.buffers.at(0)),
        real_requests_(real_requests),
        offsets_(memory_.size() / kSectorBytes, kUnknown) {}

  std::string_view name() const override { return "instant"; }

  void Submit(std::span<const IoRequest> requests) override {
    if (requests.empty()) return;
    {
      MutexLock lock(mutex_);
      for (const IoRequest& request : requests) done_.push_back({request.tag, Answer(request)});
    }
    doorbell_->Ring();
  }

  void Reap(std::vector<IoCompletion>& completions) override {
    MutexLock lock(mutex_);
    completions.insert(completions.end(), done_.begin(), done_.end());
    done_.clear();
  }

 private:
  static constexpr uint64_t kUnknown = UINT64_MAX;

  int64_t Answer(const IoRequest& request) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (request.op == IoOp::kRead && NoteRead(request)) return static_cast<int64_t>(request.size());
    ++real_requests_;
    return RunBlocking(request);
  }

  // Notes what the destination will hold. True if it holds that already.
  bool NoteRead(const IoRequest& read) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const iovec whole = {read.bytes.data(), read.bytes.size()};
    uint64_t offset = read.offset;
    bool held = true;
    for (const iovec& part : read.scattered.empty() ? std::span(&whole, 1) : read.scattered) {
      const auto* const data = static_cast<std::byte*>(part.iov_base);
      if (data < memory_.data() || data + part.iov_len > memory_.data() + memory_.size())
        return false;
      const size_t first = (data - memory_.data()) / kSectorBytes;
      for (size_t sector = 0; sector < part.iov_len / kSectorBytes;
           ++sector, offset += kSectorBytes)
        held &= std::exchange(offsets_[first + sector], offset) == offset;
    }
    return held;
  }

  const std::shared_ptr<Doorbell> doorbell_;
  const std::span<std::byte> memory_;  // The host tier.
  std::atomic<uint64_t>& real_requests_;

  Mutex mutex_;
  // Where in the data file each sector of `memory_` was last read from.
  std::vector<uint64_t> offsets_ ABSL_GUARDED_BY(mutex_);
  std::vector<IoCompletion> done_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace reckv::micro
