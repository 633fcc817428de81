#pragma once

#include <chrono>

#include "absl/strings/str_format.h"
#include "base/log.h"

namespace reckv::bench {

// Logs what a run is about to do, every few seconds at most, so that a short run logs nothing.
class Progress {
 public:
  template <typename... Args>
  void Starting(const absl::FormatSpec<Args...>& format, const Args&... args) {
    const auto now = std::chrono::steady_clock::now();
    if (now < next_) return;
    next_ = now + std::chrono::seconds(4);
    LogInfo("[%3.0f s] %s", std::chrono::duration<double>(now - start_).count(),
            absl::StrFormat(format, args...));
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::chrono::steady_clock::time_point next_ = start_ + std::chrono::seconds(1);
};

}  // namespace reckv::bench
