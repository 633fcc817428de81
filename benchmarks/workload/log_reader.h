// Reads an interaction log into events.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "benchmarks/workload/log_cells.h"
#include "benchmarks/workload/log_layout.h"
#include "reckv/status.h"

namespace reckv::bench {

struct Event {
  double time = 0;  // In the log's unit. Without a time column, the event's place in the file.
  int64_t item = 0;
  uint32_t user = 0;  // Index into Log::users.
  float action = 0;   // A word is a whole number below -1, from its hash.
};

struct Log {
  std::deque<Event> events;  // In the file's order, and never empty.
  std::vector<int64_t> users;
  bool has_actions = false;
  bool has_times = false;
  double ticks_per_second = 1;
};

struct LogOptions {
  ColumnChoices columns;
  TimeFormat time_format = TimeFormat::kAuto;
};

// Either may be empty. They let a model refuse a value while its line and its text are known.
struct EventChecks {
  std::function<Status(int64_t item, std::string_view cell)> item;
  std::function<Status(float action, std::string_view cell)> action;
};

// Stops at the first row that it cannot read. "-" is stdin.
Result<Log> ReadLog(const std::string& path, const LogOptions& options, const EventChecks& checks);

}  // namespace reckv::bench
