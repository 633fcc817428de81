#pragma once

#include <chrono>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "base/time.h"
#include "device/device.h"
#include "runtime/cache_lock.h"

namespace reckv {

// A device rings no doorbell, so its fences are polled: this often while a step waits for the
// outcome, and otherwise less often.
inline constexpr Duration kUrgentPoll = std::chrono::microseconds(30);
inline constexpr Duration kBackgroundPoll = std::chrono::microseconds(150);

// One sweep over fences. Each poll is a call to the driver, so the fences are gathered under the
// cache's lock, polled without it, and acted on under it again.
class FencePoller {
 public:
  // The fences of one `stream` of one `owner` end in the order in which they are added. So none is
  // polled after one that is still running.
  void Add(const FencePtr& fence, const void* owner, Stream stream = nullptr) {
    if (fence) fences_.emplace_back(fence, Queue(owner, stream));
  }

  void Poll(CacheLock& lock) RECKV_MAY_YIELD {
    if (fences_.empty()) return;
    lock.WhileUnlocked([&] {
      absl::flat_hash_set<Queue> running;
      for (const auto& [fence, queue] : fences_) {
        if (running.contains(queue)) continue;
        if (const Result<bool> reached = fence->Reached(); !reached.ok() || *reached) {
          outcomes_.emplace(fence.get(), reached.status());
        } else {
          running.insert(queue);
        }
      }
    });
  }

  // How the work before a fence has ended, or nothing if this sweep has not seen it end. Work that
  // has failed has stopped touching memory too.
  std::optional<Status> OutcomeOf(const FencePtr& fence) const {
    if (!fence) return Status();
    const auto found = outcomes_.find(fence.get());
    return found == outcomes_.end() ? std::nullopt : std::optional(found->second);
  }
  // The same for a call to a device, which may have failed at once.
  std::optional<Status> OutcomeOfCall(const Result<FencePtr>& call) const {
    return call.ok() ? OutcomeOf(*call) : call.status();
  }

 private:
  using Queue = std::pair<const void*, Stream>;

  std::vector<std::pair<FencePtr, Queue>> fences_;
  absl::flat_hash_map<const Fence*, Status> outcomes_;
};

}  // namespace reckv
