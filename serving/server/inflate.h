#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "reckv/status.h"

namespace reckv::serving {

// Unpacks gzip or zlib data, whichever it is, into a buffer of `max_bytes`. Gives nothing if that
// is too small.
Result<std::optional<std::string>> Inflate(std::string_view packed, size_t max_bytes);

}  // namespace reckv::serving
