#pragma once

#include <chrono>
#include <optional>

#include "base/time.h"
#include "device/device.h"

namespace reckv {

// A device rings no doorbell, so its fences are polled this often.
inline constexpr Duration kFencePoll = std::chrono::microseconds(30);

// Polls fences during one sweep. Neighbours share a fence, and each poll is a call to the driver.
class FencePoller {
 public:
  const Result<bool>& Reached(const FencePtr& fence) {
    if (fence != last_) {
      last_ = fence;
      reached_ = fence ? fence->Reached() : true;
    }
    return reached_;
  }
  // Whether the fence is reached or has failed. Either way its work has stopped touching memory.
  bool Over(const FencePtr& fence) { return !Reached(fence).ok() || *reached_; }
  // How a call to a device has ended, or nothing while its copies are still running.
  std::optional<Status> OutcomeOf(const Result<FencePtr>& call) {
    if (!call.ok()) return call.status();
    return Over(*call) ? std::optional(reached_.status()) : std::nullopt;
  }

 private:
  FencePtr last_;
  Result<bool> reached_ = true;
};

}  // namespace reckv
