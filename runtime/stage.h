#pragma once

#include <chrono>

#include "runtime/time.h"

namespace reckv {

// One hop of the transfer thread's round. Stages know nothing of locks: the cache holds its lock
// for every call to them except Run, which may touch only what Prepare set aside under leases.
class Stage {
 public:
  virtual ~Stage() = default;

  // Starts what can be started. True if it also set aside work for Run and Finish.
  virtual bool Prepare(Time now) = 0;
  // The slow part: checksums, copies.
  virtual void Run() {}
  virtual void Finish(Time /*now*/) {}

  // How long the thread may sleep for this stage's sake, if nothing rings the doorbell.
  virtual Duration Rest(Time now) const = 0;

 protected:
  // A device rings no doorbell, so its fences are polled.
  static constexpr Duration kFencePoll = std::chrono::microseconds(30);
  // While I/O is in flight, to notice if it hangs.
  static constexpr Duration kDiskWatch = std::chrono::milliseconds(25);
  static constexpr Duration kIdle = std::chrono::hours(1);
};

}  // namespace reckv
