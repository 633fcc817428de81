#include "benchmarks/logs/times.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "absl/time/time.h"
#include "base/quote.h"
#include "base/status.h"
#include "benchmarks/logs/cells.h"

namespace reckv::bench {
namespace {

// Formats are for absl::ParseTime, in which a space stands for any number of spaces, even none.
using Formats = std::span<const char* const>;

constexpr std::array kUnambiguousDays = {"%E4Y-%m-%d", "%E4Y/%m/%d", "%E4Y. %m. %d",
                                         "%E4Y%m%d",   "%E4Y-%b-%d", "%d-%b-%E4Y",
                                         "%d-%b-%y",   "%b-%d-%E4Y", "%b-%d-%y"};
constexpr std::array kDayFirst = {"%d/%m/%E4Y", "%d-%m-%E4Y", "%d. %m. %E4Y", "%d %m, %E4Y",
                                  "%d/%m/%y",   "%d-%m-%y",   "%d. %m. %y"};
constexpr std::array kMonthFirst = {"%m/%d/%E4Y", "%m-%d-%E4Y", "%m. %d. %E4Y", "%m %d, %E4Y",
                                    "%m/%d/%y",   "%m-%d-%y",   "%m. %d. %y"};
// Dots have the day first wherever they are used, and the last is the form of Amazon's reviews.
constexpr std::array kCustomary = {"%d. %m. %E4Y", "%d. %m. %y", "%m %d, %E4Y"};
constexpr std::array kClocks = {"%H:%M:%E*S %Ez", "%H:%M %Ez", "%I:%M:%E*S %p %Ez",
                                "%I:%M %p %Ez",   "%I %p %Ez", "%H%M%E*S %Ez",
                                "%H%M %Ez",       "%H %Ez"};

// Abseil knows no abbreviations of zones. CST and IST are left out, since each names several.
constexpr std::pair<const char*, const char*> kZones[] = {
    {"UTC", "Z"},   {"GMT", "Z"},   {"CET", "+01"}, {"CEST", "+02"}, {"JST", "+09"},
    {"KST", "+09"}, {"EST", "-05"}, {"EDT", "-04"}, {"CDT", "-05"},  {"MST", "-07"},
    {"MDT", "-06"}, {"PST", "-08"}, {"PDT", "-07"}};

constexpr size_t kMaxDateBytes = 96;

// Gives the seconds since 1970 of `text`, in the first of `formats` that fits all of it.
std::optional<Ticks> ParseAs(Formats formats, const std::string& text) {
  for (const char* const format : formats) {
    if (absl::Time time; absl::ParseTime(format, text, &time, /*err=*/nullptr)) {
      const timespec parts = absl::ToTimespec(time);
      return parts.tv_sec + parts.tv_nsec / 1e9L;
    }
  }
  return std::nullopt;
}

// Gives the seconds after midnight in UTC of a time in capitals, such as "10:13 PM PST".
std::optional<Ticks> ParseClock(std::string text) {
  std::ranges::replace(text, ',', '.');
  const auto* const zone = std::ranges::find_if(
      kZones, [&](const auto& named) { return absl::StrContains(text, named.first); });
  if (zone != std::end(kZones)) absl::StrReplaceAll({{zone->first, ""}}, &text);
  if (const size_t offset = text.find_first_of("+-Z"); offset == std::string::npos) {
    text += zone != std::end(kZones) ? zone->second : "Z";
  } else {
    // A zone's name says no more than the offset before it, as in "+01:00[Europe/Paris]".
    const auto is_name = [](char c) { return c == '(' || c == '[' || absl::ascii_isalpha(c); };
    text.erase(std::find_if(text.begin() + offset + 1, text.end(), is_name), text.end());
    // Abseil wants two digits for the hours of an offset.
    if (absl::ascii_isdigit(text[offset + 1]) && !absl::ascii_isdigit(text[offset + 2]))
      text.insert(offset + 1, "0");
  }
  return ParseAs(kClocks, text);
}

bool IsFillerOrWeekday(absl::string_view word) {
  constexpr std::array kFillers = {"T", "AT", "OF", "ST", "ND", "RD", "TH"};
  constexpr std::array kWeekdays = {"MONDAY", "TUESDAY",  "WEDNESDAY", "THURSDAY",
                                    "FRIDAY", "SATURDAY", "SUNDAY"};
  const auto shortens = [&](const char* name) { return absl::StartsWith(name, word); };
  return word.size() < 3 ? std::ranges::count(kFillers, word) > 0
                         : std::ranges::any_of(kWeekdays, shortens);
}

// The year, month and day of a date, in the order in which they are written.
using DayParts = absl::InlinedVector<absl::string_view, 3>;

// A day has three parts, or the one part YYYYMMDD.
bool IsWholeDay(const DayParts& parts) {
  return parts.size() == 3 ||
         (parts.size() == 1 && parts[0].size() == 8 && absl::ascii_isdigit(parts[0][0]));
}

// Adds the parts that start `text`, and gives the rest of it, which should be the time of day.
absl::string_view TakeDayParts(absl::string_view text, DayParts& parts) {
  while (true) {
    text.remove_prefix(std::min(text.find_first_not_of(" ,-/.:_"), text.size()));
    if (text.empty()) return text;
    const bool number = absl::ascii_isdigit(text[0]);
    const auto* const end =
        std::ranges::find_if_not(text, number ? absl::ascii_isdigit : absl::ascii_isalpha);
    const absl::string_view word = text.substr(0, end - text.begin());
    if (!IsFillerOrWeekday(word)) {
      const bool hour = word.size() <= 2 && text.find(':') == word.size();
      if (word.empty() || hour || IsWholeDay(parts)) return text;
      parts.push_back(word == "SEPT" ? word.substr(0, 3) : word);
    }
    text.remove_prefix(word.size());
  }
}

// Gives the seconds since 1970 of a date. `ordered` are the spellings that need a convention. The
// day and the time are parsed apart, since any spelling of one may stand beside any of the other.
std::optional<Ticks> ParseDayAndClock(std::string_view cell, Formats ordered, KnownDays& known) {
  if (cell.size() > kMaxDateBytes) return std::nullopt;
  // These are the Chinese and Japanese characters for year, month and day.
  const std::string text = absl::StrReplaceAll(absl::AsciiStrToUpper({cell.data(), cell.size()}),
                                               {{"\u5e74", "-"}, {"\u6708", "-"}, {"\u65e5", " "}});
  DayParts parts;
  absl::string_view clock = TakeDayParts(text, parts);
  // The last word may complete the day, as in "Nov 14 22:13:20 2023".
  if (const size_t space = clock.rfind(' '); !IsWholeDay(parts) && space != std::string::npos) {
    if (!TakeDayParts(clock.substr(space), parts).empty()) return std::nullopt;
    clock = absl::StripSuffix(clock.substr(0, space), ",");
  }
  // Eight digits alone are a number, and "1.2.3" is a version.
  if (!IsWholeDay(parts) || (parts.size() == 1 && clock.empty()) ||
      (parts.front().size() < 4 && parts.back().size() < 2))
    return std::nullopt;
  // Only the marks between three numbers tell a date from a list, so those marks stay.
  const bool named = std::ranges::any_of(parts, absl::ascii_isalpha, &absl::string_view::front);
  const std::string day_text =
      named ? absl::StrJoin(parts, "-") : std::string(parts.front().begin(), parts.back().end());
  auto day = known.find(day_text);
  if (day == known.end()) {
    std::optional<Ticks> midnight = ParseAs(kUnambiguousDays, day_text);
    if (!midnight) midnight = ParseAs(ordered, day_text);
    // A date before the year 1000, such as 0001-01-01, stands for a missing one.
    if (!midnight || *midnight < absl::CivilSecond(1000) - absl::CivilSecond(1970))
      return std::nullopt;
    day = known.emplace(day_text, *midnight).first;
  }
  const std::optional<Ticks> seconds = clock.empty() ? 0 : ParseClock(std::string(clock));
  return seconds ? std::optional(day->second + *seconds) : std::nullopt;
}

}  // namespace

std::optional<Ticks> ParseTicks(std::string_view cell) {
  constexpr double kMaxMagnitude = 1e30;
  if (const std::optional<int64_t> whole = ParseAll<int64_t>(cell)) return *whole;
  const std::optional<double> rough = ParseDecimal(cell);
  if (!rough || std::abs(*rough) >= kMaxMagnitude) return std::nullopt;
  return ParseAll<Ticks>(cell).value_or(*rough);
}

Result<Ticks> ParseDate(std::string_view cell, TimeFormat format, KnownDays& known) {
  const bool stated = format == TimeFormat::kDayFirst || format == TimeFormat::kMonthFirst;
  const Formats ordered = !stated                           ? Formats(kCustomary)
                          : format == TimeFormat::kDayFirst ? Formats(kDayFirst)
                                                            : kMonthFirst;
  if (const std::optional<Ticks> seconds = ParseDayAndClock(cell, ordered, known)) return *seconds;
  if (!stated && IsDate(cell)) {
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
  KnownDays known;
  return ParseDayAndClock(cell, kDayFirst, known) || ParseDayAndClock(cell, kMonthFirst, known);
}

bool IsTimeOfDay(std::string_view cell) {
  return cell.size() <= kMaxDateBytes && cell.find(':') <= 2 &&
         ParseClock(absl::AsciiStrToUpper({cell.data(), cell.size()}));
}

std::optional<Ticks> ParseCompactDate(Ticks number) {
  const Ticks stamp = number * (number < 1e8 ? 1e6 : number < 1e10 ? 1e4 : number < 1e12 ? 1e2 : 1);
  if (stamp < 1970e10 || stamp >= 2100e10 || number != std::trunc(number)) return std::nullopt;
  return ParseAs(std::array{"%E4Y%m%d%H%M%S"}, absl::StrCat(static_cast<int64_t>(stamp)));
}

bool IsPlausibleTime(Ticks number) {
  return ParseCompactDate(number) ||
         std::ranges::any_of(std::array{1.0, 1e3, 1e6, 1e9}, [&](double unit) {
           return number >= 4.7e8 * unit && number < 4.1e9 * unit;
         });
}

}  // namespace reckv::bench
