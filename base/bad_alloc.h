#pragma once

#include <exception>
#include <new>

#include "base/status.h"

namespace reckv {

// It cannot throw: if there is no memory even for the message, it gives one so short that a string
// holds it in place.
inline Status OutOfMemory() noexcept {
  try {
    return {StatusCode::kResourceExhausted,
            "the process ran out of memory; use smaller batches or tiers, and if this repeats, "
            "open the cache again"};
  } catch (const std::bad_alloc&) {
    return {StatusCode::kResourceExhausted, "out of memory"};
  }
}

// A thread's first exception allocates its share of the C++ runtime's state, and the loader ends
// the process if that fails. This allocates it now.
inline void PrepareThreadForBadAlloc() {
  [[maybe_unused]] const volatile int exceptions = std::uncaught_exceptions();
}

// For the public API's calls. Large buffers report their own failure, and this catches the small
// ones.
template <typename Call>
auto CatchingBadAlloc(const Call& call) -> decltype(call()) {
  try {
    return call();
  } catch (const std::bad_alloc&) {
    return OutOfMemory();
  }
}

}  // namespace reckv
