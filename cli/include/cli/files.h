// A program's output, where the path "-" is stdout.
#pragma once

#include <string>
#include <string_view>

#include "reckv/status.h"

namespace reckv::cli {

inline const std::string kStandardStream = "-";

// Refuses a path that WriteOutput could not open. It changes nothing, so that a run that fails
// later leaves an earlier result in place.
Status CheckOutput(const std::string& path);

// Replaces a file's content, or writes to stdout with no buffering.
Status WriteOutput(const std::string& path, std::string_view text);

}  // namespace reckv::cli
