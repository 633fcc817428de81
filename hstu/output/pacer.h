// Gives long work on one thread regular points at which it can be held up or stopped.
#pragma once

#include <algorithm>
#include <cstddef>

#include "absl/functional/function_ref.h"
#include "base/status.h"
#include "base/time.h"

namespace reckv {

class Pacer {
 public:
  // It borrows `checkpoint`, and calls it once `interval` has passed since that last returned. The
  // methods pass on its errors.
  explicit Pacer(absl::FunctionRef<Status()> checkpoint = Proceed,
                 Duration interval = std::chrono::milliseconds(2))
      : checkpoint_(checkpoint), interval_(interval), due_(Time::clock::now() + interval) {}

  Status Check() {
    unchecked_ = 0;
    if (Time::clock::now() < due_) return {};
    Status status = checkpoint_();
    due_ = Time::clock::now() + interval_;
    return status;
  }

  // Notes work on so many elements, and checks once there has been enough to repay reading the
  // clock.
  Status Count(size_t elements) { return (unchecked_ += elements) < kStep ? Status() : Check(); }

  // Calls `body(begin, end)` for the consecutive steps of [0, count).
  template <typename Body>
  Status For(size_t count, const Body& body) {
    for (size_t begin = 0; begin < count; begin += kStep) {
      const size_t end = std::min(begin + kStep, count);
      body(begin, end);
      RECKV_RETURN_IF_ERROR(Count(end - begin));
    }
    return {};
  }

  // Grows an empty vector. Touching fresh memory is slow enough to need steps too.
  template <typename Vector>
  Status Resize(Vector& values, size_t size) {
    values.reserve(size);
    return For(size, [&](size_t, size_t end) { values.resize(end); });
  }

 private:
  static constexpr size_t kStep =
      8192;  // It is under a millisecond, even if each misses the cache.

  static Status Proceed() { return {}; }

  absl::FunctionRef<Status()> checkpoint_;
  Duration interval_;
  Time due_;
  size_t unchecked_ = 0;
};

}  // namespace reckv
