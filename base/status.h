// Shorthands for making and passing on a Status.
#pragma once

#include <system_error>
#include <utility>

#include "base/format.h"
#include "reckv/status.h"

namespace reckv {

template <typename... Args>
Status InvalidArgument(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return {StatusCode::kInvalidArgument, Formatted(format, args...)};
}

template <typename... Args>
Status ResourceExhausted(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return {StatusCode::kResourceExhausted, Formatted(format, args...)};
}

template <typename... Args>
Status Unavailable(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return {StatusCode::kUnavailable, Formatted(format, args...)};
}

// Says which request an error is about, if the batch has several.
inline Status AtRequest(const Status& error, size_t index, size_t batch_size) {
  return batch_size == 1 ? error : error.At("batch[" + std::to_string(index) + ']');
}

// strerror, but safe in any thread.
inline std::string ErrnoText(int error) { return std::generic_category().message(error); }

}  // namespace reckv

#define RECKV_RETURN_IF_ERROR(expression)                                  \
  do {                                                                     \
    if (::reckv::Status reckv_status = (expression); !reckv_status.ok()) { \
      return reckv_status;                                                 \
    }                                                                      \
  } while (false)

#define RECKV_JOIN_EXPANDED(a, b) a##b
#define RECKV_JOIN(a, b) RECKV_JOIN_EXPANDED(a, b)

// RECKV_ASSIGN_OR_RETURN(Arena arena, Arena::Map(bytes));
#define RECKV_ASSIGN_OR_RETURN(target, expression)         \
  auto RECKV_JOIN(reckv_result_, __LINE__) = (expression); \
  if (!RECKV_JOIN(reckv_result_, __LINE__).ok()) {         \
    return RECKV_JOIN(reckv_result_, __LINE__).status();   \
  }                                                        \
  target = *std::move(RECKV_JOIN(reckv_result_, __LINE__))  // NOLINT(bugprone-macro-parentheses)
