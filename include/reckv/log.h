// Where RecKV's log lines go.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace reckv {

enum class LogLevel : uint8_t { kInfo, kWarning };

// Receives one line, without its newline. Calls come from any thread, one at a time, and must not
// call back into RecKV.
using LogSink = std::function<void(LogLevel, std::string_view)>;

// Replaces the sink of the whole process. An empty sink restores the default, which is stderr.
void SetLogSink(LogSink sink);

}  // namespace reckv
