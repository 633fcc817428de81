#pragma once

#include <string_view>

#include "absl/strings/str_format.h"
#include "reckv/log.h"

namespace reckv {

void Log(LogLevel level, std::string_view line);

template <typename... Args>
void LogInfo(const absl::FormatSpec<Args...>& format, const Args&... args) {
  Log(LogLevel::kInfo, absl::StrFormat(format, args...));
}

template <typename... Args>
void LogWarning(const absl::FormatSpec<Args...>& format, const Args&... args) {
  Log(LogLevel::kWarning, absl::StrFormat(format, args...));
}

}  // namespace reckv
