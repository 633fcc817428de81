// What reading and writing a program's files have in common.
#pragma once

#include <poll.h>

#include <cerrno>
#include <string>
#include <string_view>

#include "base/status.h"

namespace reckv::cli {

inline std::string Cannot(std::string_view verb, std::string_view name, int error,
                          std::string_view remedy) {
  return absl::StrFormat("cannot %s %s: %s; %s", verb, name, ErrnoText(error), remedy);
}

// Whether a transfer that has just failed is worth repeating. The parent process may have left a
// shared pipe non-blocking.
inline bool AwaitRetry(int descriptor, decltype(pollfd::events) events) {
  if (errno != EAGAIN) return errno == EINTR;
  pollfd wanted{descriptor, events, 0};
  return poll(&wanted, 1, -1) >= 0 || errno == EINTR;
}

}  // namespace reckv::cli
