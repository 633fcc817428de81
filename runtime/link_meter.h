#pragma once

#include <cstdint>
#include <optional>

#include "runtime/time.h"

namespace reckv {

// A running estimate of a link's latency and speed, from the transfers that it carries anyway.
// Only busy time counts, so the estimate is what the link can do, not what it was asked to do.
class LinkMeter {
 public:
  // The guesses that stand until the first transfers end.
  LinkMeter(double bytes_per_second, double latency_seconds)
      : seconds_per_byte_(1 / bytes_per_second), latency_seconds_(latency_seconds) {}

  void Started(uint64_t bytes, Time now);
  void Ended(uint64_t bytes, Time now);

  double seconds_per_byte() const { return seconds_per_byte_; }
  double latency_seconds() const { return latency_seconds_; }
  uint64_t bytes_in_flight() const { return bytes_in_flight_; }
  // How long transfers have been in flight without one ending.
  Duration Silence(Time now) const {
    return bytes_in_flight_ == 0 ? Duration::zero() : now - last_heard_;
  }
  // Whether the estimate is a guess, or too old to show that the link has changed.
  bool IsStale(Time now) const {
    return !last_sample_ || now - *last_sample_ >= std::chrono::seconds(1);
  }

 private:
  void Sample(Time now);

  double seconds_per_byte_;
  double latency_seconds_;
  uint64_t bytes_in_flight_ = 0;
  Time last_heard_;
  std::optional<Time> last_sample_;

  // The stretch of busy time being measured.
  Time window_start_;
  uint64_t window_bytes_ = 0;
  bool window_from_idle_ = false;
};

}  // namespace reckv
