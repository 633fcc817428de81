#pragma once

#include <algorithm>

#include "base/time.h"

namespace reckv {

// Lets through at most `capacity` + `per_second` * t in any t seconds. It starts full.
class TokenBucket {
 public:
  TokenBucket(double per_second, double capacity)
      : per_second_(per_second), capacity_(capacity), level_(capacity) {}

  double capacity() const { return capacity_; }

  double Level(Time now) const {
    return std::min(capacity_, level_ + per_second_ * ToSeconds(now - updated_));
  }

  // Takes `amount`, on credit if need be, and says when it will have been paid for.
  Time Take(double amount, Time now) {
    level_ = Level(now) - amount;
    updated_ = now;
    return level_ >= 0 ? now : now + FromSeconds(-level_ / per_second_);
  }

 private:
  double per_second_;
  double capacity_;
  double level_;
  Time updated_;
};

}  // namespace reckv
