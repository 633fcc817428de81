// Reads an interaction log into events.
#pragma once

#include <string>

#include "benchmarks/logs/events.h"
#include "reckv/status.h"

namespace reckv::bench {

struct LogOptions {
  ColumnChoices columns;
  TimeFormat time_format = TimeFormat::kAuto;
  bool skip_bad_rows = false;  // Otherwise the first row that cannot be read is an error.
};

// "-" is stdin.
Result<Log> ReadLog(const std::string& path, const LogOptions& options, const EventChecks& checks);

}  // namespace reckv::bench
