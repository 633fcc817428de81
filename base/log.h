#pragma once

#include <string_view>

#include "base/format.h"
#include "reckv/log.h"

namespace reckv {

void Log(LogLevel level, std::string_view line);

template <typename... Args>
void LogInfo(const absl::FormatSpec<Args...>& format, const Args&... args) {
  Log(LogLevel::kInfo, Formatted(format, args...));
}

template <typename... Args>
void LogWarning(const absl::FormatSpec<Args...>& format, const Args&... args) {
  Log(LogLevel::kWarning, Formatted(format, args...));
}

}  // namespace reckv
