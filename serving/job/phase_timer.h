// Divides a request's time among the queue, its loads and its computing.
#pragma once

#include <algorithm>

#include "base/time.h"
#include "reckv/hstu.h"

namespace reckv::serving {

using Phase = std::chrono::nanoseconds Timings::*;

// It is in one phase at every moment, so the phases add up to the time since its start.
class PhaseTimer {
 public:
  // It starts in the queue.
  explicit PhaseTimer(Time start = {}) : since_(start) {}

  // A `time` before the last change of phase counts as the time of that change.
  void Enter(Phase phase, Time time) {
    spent_ = Read(time);
    since_ = std::max(since_, time);
    phase_ = phase;
    followed_ = nullptr;
  }

  // Until the next Enter, this waits for loads whenever `other` does, and is otherwise in the
  // queue. So one call on `other` changes the phase of any number of timers.
  void Follow(const PhaseTimer& other, Time now) {
    Enter(&Timings::queue, now);
    followed_ = &other;
    followed_loads_ = other.Read(since_).loads;
  }

  Timings Read(Time now) const {
    now = std::max(now, since_);
    Timings spent = spent_;
    const Duration loads = followed_ ? followed_->Read(now).loads - followed_loads_ : Duration();
    spent.loads += loads;
    spent.*phase_ += now - since_ - loads;
    return spent;
  }

 private:
  Timings spent_;  // Before `since_`.
  Time since_;
  Phase phase_ = &Timings::queue;
  const PhaseTimer* followed_ = nullptr;
  Duration followed_loads_ = {};  // What `followed_` had spent on loads at `since_`.
};

}  // namespace reckv::serving
