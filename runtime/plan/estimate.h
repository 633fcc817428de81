#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>
#include <optional>
#include <utility>

#include "base/time.h"

namespace reckv {

// A running estimate of how long something takes. The planner stops using a link that looks slow,
// and so stops measuring it: bad news must be believed late, and doubted soon.
class Estimate {
 public:
  explicit Estimate(double guess) : value_(guess), baseline_(guess) {}

  double value() const { return value_; }
  bool measured() const { return sampled_at_.has_value(); }

  // `weight` is from 0 to 1. A slow sample counts in full only if the one before it was slow too.
  void Add(double sample, double weight, Time now) {
    sample = std::max(sample, kSmallest);
    const double credible = kSurprise * std::max(value_, std::exchange(last_sample_, sample));
    // Averaging logarithms follows a thousandfold change in a few samples.
    Set(value_ * std::pow(std::min(sample, credible) / value_, weight), now);
  }
  // Nothing is slower than it has just been seen to be, so one quick sample ends a slow spell.
  void AtMost(double seen, Time now) {
    if (value_ > kSurprise * seen) Set(std::max(seen, kSmallest), now);
  }

  // Whether it is time to measure again: soon after a change, and once a second when all is steady.
  bool IsStale(Time now) const {
    constexpr Duration kSoonest = std::chrono::milliseconds(5);
    constexpr Duration kLatest = std::chrono::seconds(1);
    return !sampled_at_ ||
           now - *sampled_at_ >= std::clamp((*sampled_at_ - changed_at_) / 4, kSoonest, kLatest);
  }

 private:
  static constexpr double kSurprise = 1.5;
  static constexpr double kSmallest = 1e-15;

  void Set(double value, Time now) {
    value_ = value;
    if (!sampled_at_ || value > 2 * baseline_) changed_at_ = now;
    baseline_ = changed_at_ == now ? value : std::min(baseline_, value);
    sampled_at_ = now;
  }

  double value_;
  double last_sample_ = 0;
  std::optional<Time> sampled_at_;
  // When it last doubled, and the least that it has been since.
  Time changed_at_;
  double baseline_;
};

}  // namespace reckv
