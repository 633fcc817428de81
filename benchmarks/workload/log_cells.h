// The text of an interaction log: rows into cells, and cells into ids, numbers and times.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "reckv/status.h"

namespace reckv::bench {

// Splits rows as CSV does, and trims the cells. A separator of " " stands for any run of spaces.
class RowSplitter {
 public:
  enum class End : uint8_t { kWhole, kInsideQuotes, kTextAfterQuotes };

  explicit RowSplitter(std::string_view separator) : separator_(separator) {}

  // The cells, less any empty ones at the end, stay valid until `row` changes or the next call.
  End Split(std::string_view row);
  const std::vector<std::string_view>& cells() const { return cells_; }

 private:
  std::string_view SkipSpace(std::string_view text) const;

  std::string_view separator_;
  std::vector<std::string_view> cells_;
  std::string unquoted_;
};

// A finite number, with a decimal point or comma.
std::optional<double> ParseDecimal(std::string_view cell);

// An integer of 64 bits, signed or not and perhaps spelt as a float, is itself. Other text is
// hashed.
int64_t ParseId(std::string_view cell);

enum class TimeFormat : uint8_t { kAuto, kS, kMs, kUs, kNs, kDays, kDayFirst, kMonthFirst };

// Seconds since 1970 of a date with an optional time and zone; UTC without one.
Result<double> ParseDate(std::string_view cell, TimeFormat format);

// The same for a number that spells YYYYMMDD or YYYYMMDDhhmmss.
std::optional<double> ParseCompactDate(double number);

}  // namespace reckv::bench
