// The times of a log: dates in their many spellings, and numbers in their many units.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "reckv/status.h"

namespace reckv::bench {

// A time in a log's own unit. A double would lose the nanoseconds.
using Ticks = long double;

enum class TimeFormat : uint8_t { kAuto, kS, kMs, kUs, kNs, kDays, kDayFirst, kMonthFirst };

// As ParseDecimal, with every digit of a 64-bit number.
std::optional<Ticks> ParseTicks(std::string_view cell);

// The days that ParseDate has met under one format, by their text. A log has far fewer days than
// rows, and trying the spellings of one takes longer than all the rest of a row.
using KnownDays = absl::flat_hash_map<std::string, Ticks>;

// Seconds since 1970 of a date with an optional time and zone; UTC without one.
Result<Ticks> ParseDate(std::string_view cell, TimeFormat format, KnownDays& known);

// Whether it is one with either the day or the month first.
bool IsDate(std::string_view cell);

// Whether it is a time such as 07:34:34, with no date.
bool IsTimeOfDay(std::string_view cell);

// Seconds since 1970 of a number that spells YYYYMMDD[hh[mm[ss]]].
std::optional<Ticks> ParseCompactDate(Ticks number);

// Whether a number is a time between 1985 and 2100: in seconds since 1970 or a thousandth of that
// and so on, or as the digits of a date.
bool IsPlausibleTime(Ticks number);

// A spreadsheet counts days from 1900, with the time of day as a fraction. These are 1990 to 2064.
inline bool IsSpreadsheetDay(Ticks number) { return number >= 32874 && number < 60000; }

}  // namespace reckv::bench
