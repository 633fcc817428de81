#pragma once

#include <algorithm>
#include <cmath>

namespace reckv::serving {

// Corrects the estimates of one size class on one processor, by how long its batches really took.
class Pace {
 public:
  double Expected(double seconds) const { return seconds * slowness_; }
  double AtMost(double seconds) const { return seconds * (1.1 * slowness_ + 4 * jitter_); }
  // The slowness may have been learnt under a load that has gone, so it does not raise this.
  double AtLeast(double seconds) const { return seconds * std::min(slowness_, 1.0) / 2; }

  // As TCP follows its round trips. A thread that lost its core counts for only so much.
  void Record(double estimated_seconds, double seconds) {
    if (estimated_seconds <= 0) return;
    const double error =
        std::clamp(seconds / estimated_seconds, slowness_ / 4, slowness_ * 2) - slowness_;
    slowness_ += error / 8;
    jitter_ += (std::abs(error) - jitter_) / 16;
  }

 private:
  double slowness_ = 1;
  double jitter_ = 0.05;  // The mean error in `slowness_`.
};

}  // namespace reckv::serving
