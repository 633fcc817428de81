// Timeouts that count only the time in which this process was running. After SIGSTOP, a paused
// virtual machine or a throttled container, the clock has moved but no disk has been silent.
#pragma once

#include <algorithm>
#include <chrono>

#include "base/time.h"
#include "reckv/options.h"

namespace reckv {

// However impatient steps are, a disk or a server that answers within this is not failing.
inline constexpr std::chrono::milliseconds kMinTimeout{100};

inline Duration LinkTimeout(const Options& options) {
  return std::max(std::chrono::milliseconds(options.load_timeout_ms), kMinTimeout);
}

// For work that no request waits for.
inline Duration BackgroundTimeout(const Options& options) {
  return std::max<Duration>(LinkTimeout(options), std::chrono::seconds(10));
}

// Its owner looks at it at least once a `tick`, so a longer gap shows that the owner was stopped.
class AwakeClock {
 public:
  AwakeClock(Duration tick, Time now) : tick_(tick), last_check_(now) {}

  Duration tick() const { return tick_; }
  Duration elapsed() const { return elapsed_; }
  Time last_check() const { return last_check_; }
  // What elapsed() would be after Advance(now).
  Duration At(Time now) const { return elapsed_ + std::min(now - last_check_, tick_ + tick_ / 4); }
  // Gives the time that it has counted.
  Duration Advance(Time now) {
    const Duration counted = At(now) - elapsed_;
    last_check_ = now;
    elapsed_ += counted;
    return counted;
  }

 private:
  Duration tick_;
  Time last_check_;
  Duration elapsed_{};
};

// For a thread that waits: it sleeps until NextCheck at the latest, and then calls Advance.
class Timeout {
 public:
  Timeout(Duration limit, Time now) : limit_(limit), left_(limit), clock_(limit / 4, now) {}

  Duration Advance(Time now) {
    const Duration counted = clock_.Advance(now);
    left_ -= counted;
    return counted;
  }
  void Restart() { left_ = limit_; }
  bool expired() const { return left_ <= Duration::zero(); }
  Time NextCheck(Time now) const { return now + std::min(left_, clock_.tick()); }

 private:
  Duration limit_;
  Duration left_;
  AwakeClock clock_;
};

}  // namespace reckv
