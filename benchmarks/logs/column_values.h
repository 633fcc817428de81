// What the values in a column say of its role, from a log's first rows.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "benchmarks/logs/column_names.h"
#include "benchmarks/logs/times.h"

namespace reckv::bench {

using TextRow = std::vector<std::string>;

// Missing cells count for nothing. A column is of a kind if nine values in ten are, so that a bad
// row changes nothing.
struct ColumnValues {
  // With a `list_separator`, the values are the elements of the cells' lists.
  static ColumnValues Of(Header header, std::span<const TextRow> rows, size_t column,
                         char list_separator);

  bool looks_like_time() const { return dates || time_numbers; }
  bool could_be_id() const {
    return distinct > 0 && !dates && !fractions && !clocks && !action_words;
  }
  bool could_be_action() const {
    return !looks_like_time() && !clocks && (numbers || distinct <= 64);
  }
  bool are_within(Ticks least, Ticks most) const { return numbers && low >= least && high <= most; }
  bool small_numbers() const { return are_within(-10, 10); }
  bool are_ratings() const { return small_numbers() && !sorted && !has_words; }
  bool are_years() const { return are_within(1950, 2100) && !fractions; }

  size_t index = 0;
  std::string_view name;  // Empty if the column has none.
  size_t distinct = 0;
  bool has_missing = false;
  bool has_words = false;
  bool numbers = false;
  Ticks low = 0;  // A tenth of the numbers may be below this, and a tenth above `high`.
  Ticks high = 0;
  bool sorted = false;
  bool fractions = false;  // Numbers, of which many are not whole.
  bool time_numbers = false;
  bool row_numbers = false;
  bool dates = false;
  bool clocks = false;  // Times of day.
  bool pairs = false;   // Such as "7:11".
  bool action_words = false;
  bool reviewers = false;    // Amazon's ids, which some of its files put after the item.
  bool rounded_ids = false;  // A spreadsheet has cut them to a few digits.
};

// What separates the elements, if the column's cells are lists; else 0. `hinted`: by its name.
char FindListSeparator(std::span<const TextRow> rows, size_t column, bool hinted);

// How many times a user's next row has a later time, or 0 if one ever has an earlier time.
size_t CountRisingSteps(std::span<const TextRow> rows, size_t user_column, size_t time_column);

}  // namespace reckv::bench
