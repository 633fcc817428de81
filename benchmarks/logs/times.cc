#include "benchmarks/logs/times.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <chrono>
#include <cmath>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "base/quote.h"
#include "base/status.h"
#include "benchmarks/logs/cells.h"

namespace reckv::bench {
namespace {

constexpr std::array<std::string_view, 12> kMonths = {
    "january", "february", "march",     "april",   "may",      "june",
    "july",    "august",   "september", "october", "november", "december"};
constexpr std::array<std::string_view, 7> kWeekdays = {
    "monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"};
constexpr std::array<std::string_view, 7> kFillers = {"t", "at", "of", "st", "nd", "rd", "th"};
// Hours east of UTC. CST and IST are left out, since each names several zones.
constexpr std::pair<std::string_view, int> kZones[] = {
    {"z", 0},    {"utc", 0},  {"gmt", 0},  {"cet", 1},  {"cest", 2}, {"jst", 9},  {"kst", 9},
    {"est", -5}, {"edt", -4}, {"cdt", -5}, {"mst", -7}, {"mdt", -6}, {"pst", -8}, {"pdt", -7}};

std::optional<Ticks> DaySeconds(int year, int month, int day) {
  if (month < 1 || month > 12 || day < 1 || day > 31 || year < 1000 || year > 9999)
    return std::nullopt;
  const auto date = std::chrono::year(year) / month / day;
  if (!date.ok()) return std::nullopt;
  return Ticks{86400} * std::chrono::sys_days(date).time_since_epoch().count();
}

std::optional<Ticks> ClockSeconds(int hour, int minute, int second) {
  if (std::min({hour, minute, second}) < 0 || hour > 23 || minute > 59 || second > 60) {
    return std::nullopt;
  }
  return hour * 3600 + minute * 60 + second;
}

// Collects the parts of a date and a time, in whatever order they come.
class DateScanner {
 public:
  explicit DateScanner(std::string_view text) : rest_(text) {
    while (sound_ && !rest_.empty()) {
      const char next = rest_.front();
      sound_ = absl::ascii_isdigit(next)   ? TakeNumbers()
               : absl::ascii_isalpha(next) ? TakeWord()
                                           : TakeMark();
    }
  }

  bool has_date() const { return count_ > 0 || month_ > 0; }

  std::optional<Ticks> Day(bool day_first) const {
    if (!sound_ || count_ != (month_ > 0 ? 2 : 3)) return std::nullopt;
    const auto [a, b, c] = fields_;
    if (month_ > 0)
      return a.digits == 4 ? DaySeconds(a.value, month_, b.value)
                           : DaySeconds(YearOf(b), month_, a.value);
    // Three numbers are easily something else, such as a list or a version.
    const bool with_comma = marks_.starts_with(" ,") && c.digits == 4;
    const bool marked = marks_.size() >= 2 && marks_[0] == marks_[1] &&
                        std::string_view("-/.").find(marks_[0]) != std::string_view::npos;
    if (!marked && !with_comma) return std::nullopt;
    if (a.digits == 4) return DaySeconds(a.value, b.value, c.value);
    if (c.digits == 2 && marks_[0] != '/' && !clock_) return std::nullopt;
    return day_first ? DaySeconds(YearOf(c), b.value, a.value)
                     : DaySeconds(YearOf(c), a.value, b.value);
  }

  // Nothing if only a convention could say.
  std::optional<bool> IsDayFirst() const {
    if (month_ > 0 || fields_[0].digits == 4 || marks_.starts_with('.')) return true;
    return marks_.starts_with(' ') ? std::optional(false) : std::nullopt;
  }

  std::optional<Ticks> TimeOfDay() const {
    return sound_ && clock_ ? std::optional(*clock_ - zone_seconds_) : std::nullopt;
  }

 private:
  struct Number {
    int value = -1;
    int digits = 0;
  };

  static int YearOf(Number year) {
    return year.digits != 2 ? year.value : year.value + (year.value < 70 ? 2000 : 1900);
  }

  bool Take(std::string_view word) {
    if (!rest_.starts_with(word)) return false;
    rest_.remove_prefix(word.size());
    return true;
  }

  Number TakeDigits(int most) {
    Number number;
    for (; number.digits < most && !rest_.empty() && absl::ascii_isdigit(rest_.front());
         ++number.digits) {
      number.value = std::max(number.value, 0) * 10 + (rest_.front() - '0');
      rest_.remove_prefix(1);
    }
    return number;
  }

  bool TakeNumbers() {
    const Number number = TakeDigits(8);
    const bool date_is_whole = count_ == (month_ > 0 ? 2 : 3);
    if (number.digits <= 2 && Take(":")) {
      const int minute = TakeDigits(2).value;
      return SetClock(number.value, minute, Take(":") ? TakeDigits(2).value : 0);
    }
    if (date_is_whole) {  // hh, hhmm or hhmmss.
      if (number.digits > 6 || number.digits == 3 || number.digits == 5) return false;
      const int stamp = number.value * (number.digits == 6 ? 1 : number.digits == 4 ? 100 : 10'000);
      return SetClock(stamp / 10'000, stamp / 100 % 100, stamp % 100);
    }
    after_clock_ = false;
    if (number.digits == 8 && !has_date()) {
      fields_ = {
          {{number.value / 10'000, 4}, {number.value / 100 % 100, 2}, {number.value % 100, 2}}};
      count_ = 3;
      marks_ = "--";
      return rest_.starts_with('T') || rest_.starts_with(' ') || rest_.starts_with('_');
    }
    if (count_ == fields_.size()) return false;
    fields_[count_++] = number;
    return number.digits <= 4;
  }

  bool SetClock(int hour, int minute, int second) {
    if (clock_ || !(clock_ = ClockSeconds(hour, minute, second))) return false;
    after_clock_ = true;
    if (rest_.size() < 2 || !absl::ascii_isdigit(rest_[1]) || (!Take(".") && !Take(",")))
      return true;
    Ticks place = 1;
    for (int digit = 0; (digit = TakeDigits(1).value) >= 0;) *clock_ += digit * (place /= 10);
    return true;
  }

  bool TakeWord() {
    std::string word;
    for (; !rest_.empty() && absl::ascii_isalpha(rest_.front()); rest_.remove_prefix(1))
      word += absl::ascii_tolower(rest_.front());
    const auto shortens = [&](std::string_view name) {
      return word.size() >= 3 && name.starts_with(word);
    };
    if (std::ranges::count(kFillers, word) > 0 || std::ranges::any_of(kWeekdays, shortens))
      return true;
    if (const auto* const month = std::ranges::find_if(kMonths, shortens); month != kMonths.end()) {
      return std::exchange(month_, static_cast<int>(month - kMonths.begin()) + 1) == 0;
    }
    if (!clock_) return false;
    if (word == "am" || word == "pm") {
      constexpr Ticks kHour = 3600;
      if (*clock_ < kHour || *clock_ >= 13 * kHour) return false;
      clock_ = std::fmod(*clock_, 12 * kHour) + (word == "pm" ? 12 * kHour : 0);
      return true;
    }
    const auto* const zone =
        std::ranges::find(kZones, word, [](const auto& named) { return named.first; });
    if (zone != std::end(kZones) && !has_offset_) zone_seconds_ = zone->second * 3600;
    return zone != std::end(kZones) || has_offset_;
  }

  bool TakeMark() {
    // The characters for year, month and day.
    const bool east_asian = Take("\u5e74") || Take("\u6708") || Take("\u65e5");
    const char mark = east_asian ? '-' : rest_.front();
    if (!east_asian) rest_.remove_prefix(1);
    if (after_clock_ && !has_offset_ && (mark == '+' || mark == '-')) {
      const int hours = TakeDigits(2).value;
      Take(":");
      const std::optional<Ticks> offset = ClockSeconds(hours, std::max(TakeDigits(2).value, 0), 0);
      zone_seconds_ = offset.value_or(0) * (mark == '-' ? -1 : 1);
      has_offset_ = true;
      return offset.has_value();
    }
    if (has_offset_ && (mark == '(' || mark == '[')) {  // The zone again, by name.
      rest_ = {};
      return true;
    }
    if (marks_.size() < count_) marks_ += mark;
    return std::string_view(" ,-/.:_").find(mark) != std::string_view::npos;
  }

  std::string_view rest_;
  bool sound_ = true;
  std::array<Number, 3> fields_;  // The numbers of the date, as they come.
  size_t count_ = 0;
  std::string marks_;  // The first after each of those.
  int month_ = 0;      // If it has a name.
  std::optional<Ticks> clock_;
  bool after_clock_ = false;
  Ticks zone_seconds_ = 0;
  bool has_offset_ = false;
};

}  // namespace

std::optional<Ticks> ParseTicks(std::string_view cell) {
  constexpr double kMaxMagnitude = 1e30;
  const char* const end = cell.data() + cell.size();
  if (int64_t whole = 0;
      std::from_chars(cell.data(), end, whole) == std::from_chars_result{end, {}})
    return whole;
  const std::optional<double> rough = ParseDecimal(cell);
  if (!rough || std::abs(*rough) >= kMaxMagnitude) return std::nullopt;
  Ticks exact = 0;
  return std::from_chars(cell.data(), end, exact) == std::from_chars_result{end, {}} ? exact
                                                                                     : *rough;
}

Result<Ticks> ParseDate(std::string_view cell, TimeFormat format) {
  const DateScanner date(cell);
  const bool stated = format == TimeFormat::kDayFirst || format == TimeFormat::kMonthFirst;
  const std::optional<bool> day_first =
      stated ? format == TimeFormat::kDayFirst : date.IsDayFirst();
  if (const std::optional<Ticks> day = day_first ? date.Day(*day_first) : std::nullopt)
    return *day + date.TimeOfDay().value_or(0);
  if (!day_first && IsDate(cell)) {
    return InvalidArgument(
        "the time %s may have the day or the month first; give --time-format dmy or mdy",
        Quote(cell));
  }
  return InvalidArgument(
      "the time is %s; give a number or a date such as 2022-04-15 07:34:34, or name the columns "
      "with --columns",
      Quote(cell));
}

bool IsDate(std::string_view cell) {
  const DateScanner date(cell);
  return date.Day(/*day_first=*/true) || date.Day(/*day_first=*/false);
}

std::optional<Ticks> ParseTimeOfDay(std::string_view cell) {
  const DateScanner time(cell);
  return time.has_date() ? std::nullopt : time.TimeOfDay();
}

std::optional<Ticks> ParseCompactDate(Ticks number) {
  const Ticks stamp = number * (number < 1e8 ? 1e6 : number < 1e10 ? 1e4 : number < 1e12 ? 1e2 : 1);
  if (stamp < 1970e10 || stamp >= 2100e10 || number != std::trunc(number)) return std::nullopt;
  auto digits = static_cast<int64_t>(stamp);
  std::array<int, 5> parts;  // From the seconds to the month.
  for (int& part : parts) part = static_cast<int>(std::exchange(digits, digits / 100) % 100);
  const std::optional<Ticks> day = DaySeconds(static_cast<int>(digits), parts[4], parts[3]);
  const std::optional<Ticks> time = ClockSeconds(parts[2], parts[1], parts[0]);
  return day && time ? std::optional(*day + *time) : std::nullopt;
}

bool IsPlausibleTime(Ticks number) {
  return ParseCompactDate(number) ||
         std::ranges::any_of(std::array{1.0, 1e3, 1e6, 1e9}, [&](double unit) {
           return number >= 4.7e8 * unit && number < 4.1e9 * unit;
         });
}

}  // namespace reckv::bench
