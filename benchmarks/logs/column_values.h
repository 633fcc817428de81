// What the values in a column say of its role, from a log's first rows.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace reckv::bench {

using TextRow = std::vector<std::string>;

// Missing cells count for nothing. A column is of a kind if nine values in ten are, so that a bad
// row changes nothing.
struct ColumnValues {
  // With a `list_separator`, the values are the elements of the cells' lists.
  static ColumnValues Of(std::span<const TextRow> rows, size_t column, char list_separator);

  bool looks_like_time() const { return dates || time_numbers; }
  bool could_be_id() const { return !dates && !fractions && !clocks; }

  size_t distinct = 0;
  bool has_missing = false;
  bool numbers = false;
  bool fractions = false;      // Numbers, of which many are not whole.
  bool small_numbers = false;  // As ratings are.
  bool time_numbers = false;
  bool row_numbers = false;
  bool dates = false;
  bool clocks = false;  // Times of day.
  bool action_words = false;
  bool reviewers = false;    // Amazon's ids, which some of its files put after the item.
  bool prices = false;       // Fractions that no rating has.
  bool rounded_ids = false;  // A spreadsheet has cut them to a few digits.
};

// What separates the elements, if the column's cells are lists; else 0. `hinted`: by its name.
char FindListSeparator(std::span<const TextRow> rows, size_t column, bool hinted);

// How many times a user's next row has a later or equal time, if that is every time; else 0.
size_t CountRisingSteps(std::span<const TextRow> rows, size_t user_column, size_t time_column);

}  // namespace reckv::bench
