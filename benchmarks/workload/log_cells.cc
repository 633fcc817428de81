#include "benchmarks/workload/log_cells.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <chrono>
#include <cmath>
#include <span>
#include <utility>

#include "base/hash.h"
#include "base/quote.h"
#include "base/status.h"

namespace reckv::bench {
namespace {

constexpr std::string_view kNoBreakSpace = "\xC2\xA0";
constexpr size_t kNowhere = std::string_view::npos;

std::string_view TrimEnd(std::string_view text) {
  while (text.ends_with(' ') || text.ends_with('\t') || text.ends_with(kNoBreakSpace)) {
    text.remove_suffix(text.ends_with(kNoBreakSpace) ? 2 : 1);
  }
  return text;
}

template <typename Number>
std::optional<Number> ParseAll(std::string_view text) {
  Number value{};
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || stop != text.data() + text.size()) return std::nullopt;
  return value;
}

// Reads a date from left to right.
class Cursor {
 public:
  explicit Cursor(std::string_view text) : rest_(text) {}

  bool done() const { return rest_.empty(); }
  bool Take(std::string_view word) {
    if (!rest_.starts_with(word)) return false;
    rest_.remove_prefix(word.size());
    return true;
  }
  // 0 if the next character is none of these.
  char TakeOneOf(std::string_view characters) {
    if (done() || characters.find(rest_.front()) == kNowhere) return 0;
    const char taken = rest_.front();
    rest_.remove_prefix(1);
    return taken;
  }
  // -1 if there is no digit.
  int TakeNumber(int max_digits) {
    int number = -1;
    for (; max_digits > 0 && !done() && rest_.front() >= '0' && rest_.front() <= '9';
         --max_digits) {
      number = std::max(number, 0) * 10 + (rest_.front() - '0');
      rest_.remove_prefix(1);
    }
    return number;
  }

 private:
  std::string_view rest_;
};

std::optional<double> DaySeconds(int year, int month, int day) {
  if (month < 1 || month > 12 || day < 1 || day > 31 || year < 1000) return std::nullopt;
  const auto date = std::chrono::year(year) / month / day;
  if (!date.ok()) return std::nullopt;
  return 86400.0 * std::chrono::sys_days(date).time_since_epoch().count();
}

std::optional<double> ClockSeconds(int hour, int minute, int second) {
  if (std::min({hour, minute, second}) < 0 || hour > 23 || minute > 59 || second > 60) {
    return std::nullopt;
  }
  return hour * 3600 + minute * 60 + second;
}

// "7:34", "07:34:34.5 PM" or "07:34:34+02:00", as seconds after midnight in UTC.
std::optional<double> TakeTimeOfDay(Cursor& cursor) {
  int hour = cursor.TakeNumber(2);
  const int minute = cursor.Take(":") ? cursor.TakeNumber(2) : -1;
  const int second = cursor.Take(":") ? cursor.TakeNumber(2) : 0;
  double extra = 0;
  if (cursor.TakeOneOf(".,") != 0) {
    double place = 1;
    for (int digit = 0; (digit = cursor.TakeNumber(1)) >= 0;) extra += digit * (place /= 10);
  }
  cursor.Take(" ");
  if (const char half = cursor.TakeOneOf("APap"); half != 0) {
    if (cursor.TakeOneOf("Mm") == 0 || hour < 1 || hour > 12) return std::nullopt;
    hour = hour % 12 + (half == 'P' || half == 'p' ? 12 : 0);
  }
  if (!cursor.Take("Z") && !cursor.Take("UTC")) cursor.Take("GMT");
  if (const char sign = cursor.TakeOneOf("+-"); sign != 0) {
    const int hours = cursor.TakeNumber(2);
    cursor.Take(":");
    const std::optional<double> zone = ClockSeconds(hours, std::max(cursor.TakeNumber(2), 0), 0);
    if (!zone) return std::nullopt;
    extra += sign == '-' ? *zone : -*zone;
  }
  const std::optional<double> clock = ClockSeconds(hour, minute, second);
  return clock ? std::optional(*clock + extra) : std::nullopt;
}

}  // namespace

std::string_view RowSplitter::SkipSpace(std::string_view text) const {
  while (text.starts_with(' ') || text.starts_with(kNoBreakSpace) ||
         (text.starts_with('\t') && separator_ != "\t")) {
    text.remove_prefix(text.starts_with(kNoBreakSpace) ? 2 : 1);
  }
  return text;
}

RowSplitter::End RowSplitter::Split(std::string_view row) {
  cells_.clear();
  unquoted_.clear();
  unquoted_.reserve(row.size());  // Cells point into it, so it must not move.
  for (size_t end = 0; end != kNowhere;) {
    row = SkipSpace(row);
    if (!row.starts_with('"')) {
      end = row.find(separator_);
      cells_.push_back(TrimEnd(row.substr(0, end)));
    } else {
      const size_t start = unquoted_.size();
      do {
        const size_t quote = row.find('"', 1);
        if (quote == kNowhere) return End::kInsideQuotes;
        const bool doubled = row.substr(quote + 1).starts_with('"');
        unquoted_ += row.substr(1, doubled ? quote : quote - 1);
        row.remove_prefix(quote + 1);
      } while (row.starts_with('"'));
      cells_.push_back(TrimEnd(SkipSpace(std::string_view(unquoted_).substr(start))));
      end = row.find(separator_);
      if (!TrimEnd(row.substr(0, end)).empty()) return End::kTextAfterQuotes;
    }
    if (end != kNowhere) row.remove_prefix(end + separator_.size());
  }
  while (!cells_.empty() && cells_.back().empty()) cells_.pop_back();
  return End::kWhole;
}

std::optional<double> ParseDecimal(std::string_view cell) {
  if (cell.starts_with('+')) cell.remove_prefix(1);
  if (const std::optional<int64_t> whole = ParseAll<int64_t>(cell)) return *whole;
  std::optional<double> number = ParseAll<double>(cell);
  if (const size_t comma = cell.find(','); !number && comma != kNowhere) {
    std::string with_point(cell);
    with_point[comma] = '.';
    number = ParseAll<double>(with_point);
  }
  return number && std::isfinite(*number) ? number : std::nullopt;
}

int64_t ParseId(std::string_view cell) {
  std::string_view digits = cell;
  const size_t last = cell.find_last_not_of('0');
  if (last != kNowhere && last + 1 < cell.size() && (cell[last] == '.' || cell[last] == ',')) {
    digits = cell.substr(0, last);
  }
  // "007" and "7" are two names.
  if (digits.size() == 1 || !digits.starts_with('0')) {
    if (const std::optional<int64_t> id = ParseAll<int64_t>(digits)) return *id;
    if (const std::optional<uint64_t> id = ParseAll<uint64_t>(digits)) return *id;
  }
  // As numpy.savetxt writes it. Without the sign, "1e5" may be a name in hexadecimal.
  if (const size_t sign = cell.rfind('+'); sign != kNowhere && sign > 0) {
    const std::optional<double> id = ParseAll<double>(cell);
    if (id && std::abs(*id) <= 0x1p53 && *id == std::trunc(*id)) return static_cast<int64_t>(*id);
  }
  return static_cast<int64_t>(Hash64(std::as_bytes(std::span(cell)), 0));
}

Result<double> ParseDate(std::string_view cell, TimeFormat format) {
  Cursor cursor(cell);
  const int first = cursor.TakeNumber(4);
  const char mark = cursor.TakeOneOf("-/.");
  const int second = cursor.TakeNumber(2);
  const int third = mark != 0 && cursor.TakeOneOf({&mark, 1}) != 0 ? cursor.TakeNumber(4) : -1;
  std::optional<double> day;
  if (first >= 1000) {
    day = DaySeconds(first, second, third);
  } else if (format == TimeFormat::kMonthFirst) {
    day = DaySeconds(third, first, second);
  } else if (format == TimeFormat::kDayFirst || mark == '.') {
    day = DaySeconds(third, second, first);
  } else if (third >= 1000) {
    return InvalidArgument(
        "the time %s may have the day or the month first; give --time-format dmy or mdy",
        Quote(cell));
  }
  std::optional<double> time = 0;
  if (cursor.Take(", ") || cursor.TakeOneOf("T ") != 0) time = TakeTimeOfDay(cursor);
  if (day && time && cursor.done()) return *day + *time;
  return InvalidArgument(
      "the time is %s; give a number or a date such as 2022-04-15 07:34:34, or name the columns "
      "with --columns",
      Quote(cell));
}

std::optional<double> ParseCompactDate(double number) {
  const double stamp = number < 1e8 ? number * 1e6 : number;
  if (stamp < 1970e10 || stamp >= 2100e10 || number != std::trunc(number)) return std::nullopt;
  auto digits = static_cast<int64_t>(stamp);
  std::array<int, 5> parts;  // From the seconds to the month.
  for (int& part : parts) part = static_cast<int>(std::exchange(digits, digits / 100) % 100);
  const std::optional<double> day = DaySeconds(static_cast<int>(digits), parts[4], parts[3]);
  const std::optional<double> time = ClockSeconds(parts[2], parts[1], parts[0]);
  return day && time ? std::optional(*day + *time) : std::nullopt;
}

}  // namespace reckv::bench
