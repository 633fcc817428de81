// The calls that have arrived and not ended, for whoever must wait for them.
#pragma once

#include <cstdint>
#include <set>

#include "base/mutex.h"

namespace reckv::serving {

// Any thread may use it. Only Add allocates.
class OpenCalls {
 public:
  // Gives the call's number.
  uint64_t Add() {
    const MutexLock lock(mutex_);
    unsubmitted_.insert(++last_number_);
    ++count_;
    return last_number_;
  }
  // The call will give no more requests to an engine or a cache.
  void MarkSubmitted(uint64_t number) {
    const MutexLock lock(mutex_);
    if (unsubmitted_.erase(number) > 0) changed_.NotifyAll();
  }
  void Remove(uint64_t number) {
    const MutexLock lock(mutex_);
    unsubmitted_.erase(number);
    --count_;
    changed_.NotifyAll();
  }

  // Waits for the calls that have arrived by now, and not for later ones.
  void AwaitSubmitted() {
    const MutexLock lock(mutex_);
    const uint64_t last = last_number_;
    while (!unsubmitted_.empty() && *unsubmitted_.begin() <= last) changed_.Wait(mutex_);
  }
  void AwaitNone() {
    const MutexLock lock(mutex_);
    while (count_ > 0) changed_.Wait(mutex_);
  }

 private:
  Mutex mutex_;
  CondVar changed_;
  uint64_t last_number_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t count_ ABSL_GUARDED_BY(mutex_) = 0;
  std::set<uint64_t> unsubmitted_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace reckv::serving
