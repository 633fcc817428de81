#include "benchmarks/workload/log_reader.h"

#include <algorithm>
#include <cmath>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "base/quote.h"
#include "base/status.h"
#include "base/units.h"
#include "cli/files.h"

namespace reckv::bench {
namespace {

constexpr size_t kMaxRowBytes = kMiB;
constexpr size_t kMaxLogEvents = 1'000'000'000;
constexpr size_t kLinesToDetect = 200;
constexpr size_t kUsersAtOnce = 64;
constexpr double kMaxMagnitude = 1e30;

bool IsBlank(std::string_view line) {
  return line.find_first_not_of(" \t,;|:\"\x1A") == std::string_view::npos;
}

// How dumps spell a value that is not there.
bool IsMissing(std::string_view cell) {
  if (cell.empty()) return true;
  if (cell.front() >= '0' && cell.front() <= '9') return false;
  return std::ranges::any_of(std::array{"nan", "null", "n/a", "#n/a", "\\n"},
                             [&](const char* word) {
                               return absl::EqualsIgnoreCase({cell.data(), cell.size()}, word);
                             });
}

// The unit that puts the log's typical time between 1973 and 5138.
double InferTicksPerSecond(const std::deque<Event>& events) {
  std::vector<double> sample;
  for (size_t i = 0; i < events.size(); i += events.size() / 1000 + 1) {
    sample.push_back(std::abs(events[i].time));
  }
  std::ranges::sort(sample);
  double ticks = 1;
  while (sample[sample.size() / 2] / ticks >= 1e11 && ticks < 1e9) ticks *= 1000;
  return ticks;
}

// A spreadsheet counts days from 1900, with the time of day as a fraction. These are 1990 to 2064.
bool AreSpreadsheetDays(const std::deque<Event>& events) {
  return std::ranges::all_of(
             events,
             [](const Event& event) { return event.time >= 32874 && event.time < 60000; }) &&
         std::ranges::any_of(
             events, [](const Event& event) { return event.time != std::trunc(event.time); });
}

// Takes lines, and holds the first ones back until they have shown the layout.
class LogBuilder {
 public:
  LogBuilder(const LogOptions& options, const EventChecks& checks)
      : options_(options), checks_(checks) {}

  Status AddLine(std::string_view line) {
    if (line.find('\0') != std::string_view::npos) {
      return At(lines_ + 1,
                InvalidArgument("it is not text; unpack the file, or export it as CSV"));
    }
    if (splitter_) return Take(line, ++lines_);
    ++lines_;
    head_.emplace_back(line);
    return head_.size() < kLinesToDetect ? Status() : Detect();
  }

  Status RefuseLongLine() const {
    return At(lines_ + 1,
              InvalidArgument("it is over the limit of %d MiB; end each row with LF or CRLF",
                              kMaxRowBytes / kMiB));
  }

  Result<Log> Finish() && {
    if (!splitter_) RECKV_RETURN_IF_ERROR(Detect());
    if (!open_row_.empty()) return UnclosedQuote();
    if (log_.events.empty()) return InvalidArgument("it holds no events; give a row for each");
    IndexUsers();
    const std::string unit = SettleTimes();
    LogInfo("read %d events: %s%s", log_.events.size(), layout_.Describe(), unit);
    if (repeated_headers_ > 0) LogInfo("%d rows only repeat the header", repeated_headers_);
    return std::move(log_);
  }

 private:
  static Status At(size_t line, const Status& status) {
    return status.ok() ? status : status.At(absl::StrCat("line ", line));
  }
  Status UnclosedQuote() const {
    return At(row_line_, InvalidArgument("a quote opens and never closes; close or double it"));
  }

  Status Detect() {
    if (std::ranges::all_of(head_, IsBlank)) {
      head_.clear();
      return {};
    }
    const size_t first_line = lines_ - head_.size() + 1;
    const Result<LogLayout> layout = DetectLayout(head_, options_.columns);
    if (!layout.ok())
      return At(first_line + (std::ranges::find_if_not(head_, IsBlank) - head_.begin()),
                layout.status());
    layout_ = *layout;
    splitter_.emplace(layout_.separator);
    log_.has_actions = layout_.columns[kActionColumn] || !layout_.mask.empty();
    log_.has_times = layout_.columns[kTimeColumn].has_value();
    if (log_.has_times && time_format_ == TimeFormat::kAuto) time_format_ = InferDateOrder();
    const size_t header = layout_.header.empty() ? SIZE_MAX : layout_.first_row - 1;
    for (size_t i = 0; i < head_.size(); ++i) {
      if (i >= layout_.first_row) {
        RECKV_RETURN_IF_ERROR(Take(head_[i], first_line + i));
      } else if (i != header && !IsBlank(head_[i])) {
        LogInfo("line %d is a title or a comment, and no event: %s", first_line + i,
                Quote(head_[i]));
      }
    }
    return {};
  }

  // The order of day and month, if the first lines allow only one.
  TimeFormat InferDateOrder() const {
    const size_t column = layout_.columns[kTimeColumn].value();
    RowSplitter splitter(layout_.separator);
    for (const std::string& line : head_) {
      splitter.Split(line);
      if (column >= splitter.cells().size()) continue;
      const bool day_first = ParseDate(splitter.cells()[column], TimeFormat::kDayFirst).ok();
      if (day_first == ParseDate(splitter.cells()[column], TimeFormat::kMonthFirst).ok()) continue;
      return day_first ? TimeFormat::kDayFirst : TimeFormat::kMonthFirst;
    }
    return TimeFormat::kAuto;
  }

  // A quoted cell may go on over several lines.
  Status Take(std::string_view line, size_t number) {
    if (open_row_.empty()) {
      row_line_ = number;
    } else {
      if (open_row_.size() > kMaxRowBytes) return UnclosedQuote();
      open_row_.append("\n").append(line);
      if (std::ranges::count(line, '"') % 2 == 0) return {};
      line = open_row_;
    }
    const RowSplitter::End end = splitter_->Split(line);
    if (end == RowSplitter::End::kInsideQuotes) {
      if (open_row_.empty()) open_row_ = line;
      return {};
    }
    Status status;
    if (end == RowSplitter::End::kTextAfterQuotes) {
      status = InvalidArgument(
          "text follows a closing quote in %s; double the quotes inside a cell", Quote(line));
    } else if (std::ranges::equal(splitter_->cells(), layout_.header)) {
      repeated_headers_ += !layout_.header.empty();
    } else if (!IsBlank(line) && !splitter_->cells().empty()) {
      status = AddEvent(line);
    }
    open_row_.clear();
    return At(row_line_, status);
  }

  Status AddEvent(std::string_view row) {
    const std::vector<std::string_view>& cells = splitter_->cells();
    if (cells.size() > layout_.width) {
      return InvalidArgument("%s has %d cells, not %d; quote a cell that holds the separator",
                             Quote(row), cells.size(), layout_.width);
    }
    if (log_.events.size() == kMaxLogEvents) {
      return InvalidArgument("the log is over the limit of %d events; give a part of it",
                             kMaxLogEvents);
    }
    std::array<std::string_view, kRoleNames.size()> by_role;
    for (size_t role = 0; role < by_role.size(); ++role) {
      const std::optional<size_t> column = layout_.columns[role];
      if (!column) continue;
      if (*column < cells.size()) by_role[role] = cells[*column];
      if (IsMissing(by_role[role])) {
        return InvalidArgument("%s has no %s in column %d; fill it in, or remove the row",
                               Quote(row), std::string(kRoleNames[role]), *column + 1);
      }
    }
    Event event = {.time = static_cast<double>(log_.events.size()),
                   .item = ParseId(by_role[kItemColumn])};
    if (log_.has_times) {
      RECKV_ASSIGN_OR_RETURN(event.time, ReadTime(by_role[kTimeColumn]));
    }
    if (log_.has_actions) {
      RECKV_ASSIGN_OR_RETURN(event.action, layout_.mask.empty() ? ReadAction(by_role[kActionColumn])
                                                                : ReadMask(cells));
      if (checks_.action)
        RECKV_RETURN_IF_ERROR(checks_.action(event.action, by_role[kActionColumn]));
    }
    if (checks_.item) RECKV_RETURN_IF_ERROR(checks_.item(event.item, by_role[kItemColumn]));
    log_.events.push_back(event);
    user_indexes_.prefetch(pending_users_.emplace_back(ParseId(by_role[kUserColumn])));
    if (pending_users_.size() == kUsersAtOnce) IndexUsers();
    return {};
  }

  // In batches, because with millions of users each lookup would wait for memory.
  void IndexUsers() {
    auto event = log_.events.end() - std::ssize(pending_users_);
    for (const int64_t user : pending_users_) {
      const auto [entry, added] = user_indexes_.try_emplace(user, log_.users.size());
      if (added) log_.users.push_back(user);
      (event++)->user = entry->second;
    }
    pending_users_.clear();
  }

  Result<double> ReadTime(std::string_view cell) {
    const std::optional<double> number = ParseDecimal(cell);
    Result<double> time = number && std::abs(*number) < kMaxMagnitude
                              ? Result<double>(*number)
                              : ParseDate(cell, time_format_);
    if (log_.events.empty()) times_are_dates_ = !number;
    if (!time.ok() || times_are_dates_ == !number) return time;
    return InvalidArgument("the time is %s, but earlier ones are %s; use one form throughout",
                           Quote(cell), times_are_dates_ ? "dates" : "numbers");
  }

  // A word among numbers is more likely a slip than an action, even in the first row.
  Result<float> ReadAction(std::string_view cell) {
    const std::optional<double> number = ParseDecimal(cell);
    const bool word = !number || std::abs(*number) >= kMaxMagnitude;
    if (log_.events.empty()) {
      actions_are_words_ = word;
      first_action_ = absl::StrFormat("line %d has %s", row_line_, Quote(cell));
    }
    if (word != actions_are_words_) {
      return InvalidArgument("the action is %s, but %s; use either numbers or words throughout",
                             Quote(cell), first_action_);
    }
    if (word) return -2.0F - static_cast<float>(ParseId(cell) & 0x7FFFFF);
    return static_cast<float>(number.value_or(0) + 0.0);  // The sum turns -0 into 0.
  }

  Result<float> ReadMask(const std::vector<std::string_view>& cells) const {
    int mask = 0;
    for (const auto [column, bit] : layout_.mask) {
      const std::string_view cell = column < cells.size() ? cells[column] : "";
      const std::optional<double> flag = ParseDecimal(cell);
      if (!flag)
        return InvalidArgument("%s is %s; give 0 or 1", layout_.header[column], Quote(cell));
      if (*flag != 0) mask |= 1 << bit;
    }
    return static_cast<float>(mask);
  }

  // Chooses one unit for the whole file, and describes it.
  std::string SettleTimes() {
    if (!log_.has_times || times_are_dates_) return "";
    const TimeFormat format = options_.time_format;
    const auto is_date = [](const Event& event) {
      return ParseCompactDate(event.time).has_value();
    };
    const std::string name =
        layout_.header.empty() ? "" : layout_.header[layout_.columns[kTimeColumn].value()];
    if (format >= TimeFormat::kS && format <= TimeFormat::kNs) {
      log_.ticks_per_second =
          std::pow(1000, static_cast<int>(format) - static_cast<int>(TimeFormat::kS));
    } else if (format == TimeFormat::kDays || AreSpreadsheetDays(log_.events)) {
      for (Event& event : log_.events) event.time = std::round(event.time * 86400);
      return " in days";
    } else if (std::ranges::all_of(log_.events, is_date)) {
      for (Event& event : log_.events) event.time = ParseCompactDate(event.time).value();
      return " as digits of a date";
    } else {
      log_.ticks_per_second =
          absl::EndsWithIgnoreCase(name, "_ms") ? 1000 : InferTicksPerSecond(log_.events);
    }
    constexpr std::array kUnits = {" in s", " in ms", " in us", " in ns"};
    return kUnits[std::lround(std::log10(log_.ticks_per_second) / 3)];
  }

  const LogOptions& options_;
  const EventChecks& checks_;
  Log log_;
  absl::flat_hash_map<int64_t, uint32_t> user_indexes_;
  std::vector<int64_t> pending_users_;  // Of the last events, whose `user` is not set yet.
  std::vector<std::string> head_;
  LogLayout layout_;
  TimeFormat time_format_ = options_.time_format;
  std::optional<RowSplitter> splitter_;  // Set once the layout is known.
  std::string open_row_;                 // The lines so far of a row whose quote is open.
  size_t lines_ = 0;
  size_t row_line_ = 0;
  size_t repeated_headers_ = 0;
  bool times_are_dates_ = false;
  bool actions_are_words_ = false;
  std::string first_action_;
};

Result<Log> ReadAll(cli::LineReader& input, LogBuilder builder) {
  while (true) {
    RECKV_ASSIGN_OR_RETURN(const std::optional<cli::LineReader::Line> line, input.Next());
    if (!line) return std::move(builder).Finish();
    if (line->too_long) return builder.RefuseLongLine();
    std::string_view text = line->text;
    if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);  // Files were joined here.
    while (text.ends_with('\r')) text.remove_suffix(1);
    // A lone CR ends a line too.
    for (size_t end = 0; end != std::string_view::npos; text.remove_prefix(end + 1)) {
      end = text.find('\r');
      RECKV_RETURN_IF_ERROR(builder.AddLine(text.substr(0, end)));
    }
  }
}

}  // namespace

Result<Log> ReadLog(const std::string& path, const LogOptions& options, const EventChecks& checks) {
  RECKV_ASSIGN_OR_RETURN(cli::LineReader input, cli::LineReader::Open(path, kMaxRowBytes));
  Result<Log> log = ReadAll(input, LogBuilder(options, checks));
  if (!log.ok()) return log.status().At(path);
  return log;
}

}  // namespace reckv::bench
