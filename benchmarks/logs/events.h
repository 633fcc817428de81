// Turns a log's rows into events.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "benchmarks/logs/layout.h"
#include "benchmarks/logs/row_splitter.h"
#include "benchmarks/logs/times.h"
#include "reckv/status.h"

namespace reckv::bench {

struct Event {
  Ticks time = 0;  // Without a time column, the event's place in the file.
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
  uint64_t skipped_rows = 0;
};

// Either may be empty. They let a model refuse a value while its line and its text are known.
struct EventChecks {
  std::function<Status(int64_t item, std::string_view cell)> item;
  std::function<Status(float action, std::string_view cell)> action;
};

class EventCollector {
 public:
  // Borrows the first two.
  EventCollector(const LogLayout& layout, const EventChecks& checks, TimeFormat time_format);

  // Adds all the row's events, or none. `text` is for messages.
  Status AddRow(RowCells cells, std::string_view text);
  size_t size() const { return log_.events.size(); }

  // For a log with events. Chooses one unit for all its times, and says in the log what was read.
  Log Finish() &&;

 private:
  Status SplitRow(RowCells cells, std::string_view text);
  Status RefuseMissing(Role role, std::string_view text) const;
  Result<Event> ReadEvent(size_t index, RowCells cells, std::string_view text);
  Result<Ticks> ReadTime(std::string_view cell, RowCells cells);
  Result<float> ReadAction(std::string_view cell) const;
  Result<float> ReadMask(RowCells cells) const;
  void IndexUsers();
  std::string SettleTimes();

  const LogLayout& layout_;
  const Columns& columns_;
  const EventChecks& checks_;
  const TimeFormat time_format_;
  KnownDays known_days_;
  Log log_;
  size_t missing_actions_ = 0;
  absl::flat_hash_map<int64_t, uint32_t> user_indexes_;
  std::vector<int64_t> pending_users_;  // Of the last events, whose `user` is not set yet.
  // Of the current row: for each role, a value for each event or one for all.
  std::array<std::vector<std::string_view>, kRoleNames.size()> values_;
};

}  // namespace reckv::bench
