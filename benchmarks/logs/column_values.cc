#include "benchmarks/logs/column_values.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <map>
#include <set>
#include <utility>

#include "benchmarks/logs/cells.h"
#include "benchmarks/logs/column_names.h"
#include "benchmarks/logs/times.h"

namespace reckv::bench {
namespace {

using Values = std::vector<std::string_view>;

constexpr size_t kElementsFromACell = 16;
constexpr double kLargestRating = 10;

Values CellsOf(std::span<const TextRow> rows, size_t column) {
  Values cells;
  for (const TextRow& row : rows) {
    if (column < row.size() && !IsMissing(row[column])) cells.push_back(row[column]);
  }
  return cells;
}

template <typename Value>
bool Mostly(const std::vector<Value>& values, const auto& holds) {
  return !values.empty() && 10 * std::ranges::count_if(values, holds) >= 9 * std::ssize(values);
}

bool IsWholeNumber(std::string_view text) {
  return !text.empty() && text.find_first_not_of("0123456789") == std::string_view::npos;
}

// Such as "123" or "N123".
bool IsCode(std::string_view text) {
  return IsWholeNumber(
      text.substr(!text.empty() && std::isalpha(static_cast<unsigned char>(text[0])) != 0 ? 1 : 0));
}

bool IsReviewer(std::string_view text) {
  return text.size() > 10 && text.size() <= 21 && text.starts_with('A') &&
         text.find_first_not_of("0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ") == std::string_view::npos;
}

}  // namespace

ColumnValues ColumnValues::Of(std::span<const TextRow> rows, size_t column, char list_separator) {
  Values values = CellsOf(rows, column);
  ColumnValues facts = {.has_missing = values.size() < rows.size()};
  if (Values elements; list_separator != 0) {
    for (const std::string_view cell : std::exchange(values, {})) {
      SplitListCell(cell, list_separator, elements);
      elements.resize(std::min(elements.size(), kElementsFromACell));
      values.insert(values.end(), elements.begin(), elements.end());
    }
  }
  facts.distinct = std::set(values.begin(), values.end()).size();
  std::vector<Ticks> numbers;
  for (const std::string_view value : values) {
    if (const std::optional<Ticks> number = ParseTicks(value)) numbers.push_back(*number);
  }
  facts.numbers = !values.empty() && 2 * numbers.size() >= values.size();
  if (!facts.numbers) {
    facts.dates = Mostly(values, IsDate);
    facts.clocks =
        Mostly(values, [](std::string_view cell) { return ParseTimeOfDay(cell).has_value(); });
    facts.reviewers = Mostly(values, IsReviewer);
    facts.action_words =
        !values.empty() && 2 * std::ranges::count_if(values, IsActionWord) > std::ssize(values);
    return facts;
  }
  facts.fractions = !Mostly(numbers, [](Ticks number) { return number == std::trunc(number); });
  facts.prices =
      !Mostly(numbers, [](Ticks number) { return 2 * number == std::trunc(2 * number); });
  facts.rounded_ids = std::ranges::any_of(values, [](std::string_view cell) {
    return cell.find("E+") != std::string_view::npos && ParseDecimal(cell) >= 1e11;
  });
  facts.small_numbers =
      Mostly(numbers, [](Ticks number) { return std::abs(number) <= kLargestRating; });
  facts.time_numbers =
      Mostly(numbers, IsPlausibleTime) || (facts.fractions && Mostly(numbers, IsSpreadsheetDay));
  facts.row_numbers = numbers.size() >= 3 && numbers[0] <= 1 &&
                      std::ranges::adjacent_find(
                          numbers, [](Ticks a, Ticks b) { return b != a + 1; }) == numbers.end();
  return facts;
}

char FindListSeparator(std::span<const TextRow> rows, size_t column, bool hinted) {
  const Values cells = CellsOf(rows, column);
  if (Mostly(cells, IsBracketed)) return ',';
  Values elements;
  for (const char separator : {',', ';', '|', '^', ' '}) {
    bool several = false;
    const bool numeric = Mostly(cells, [&](std::string_view cell) {
      if (cell.find(separator) == std::string_view::npos) return IsCode(cell);
      SplitListCell(cell, separator, elements);
      // "36,00" and "1,234,567" are each one number.
      const bool grouped = elements.size() > 1 && elements[0].size() <= 3 &&
                           IsWholeNumber(elements[0]) &&
                           std::all_of(elements.begin() + 1, elements.end(),
                                       [](std::string_view part) { return part.size() == 3; });
      several |= elements.size() > 1 && !grouped &&
                 (elements.size() > 2 || ParseDecimal(elements[1]) != 0);
      return std::ranges::all_of(elements, IsCode);
    });
    const auto has_it = [&](std::string_view cell) {
      return cell.find(separator) != std::string_view::npos;
    };
    if (hinted ? std::ranges::any_of(cells, has_it) : numeric && several) return separator;
  }
  return 0;
}

size_t CountRisingSteps(std::span<const TextRow> rows, size_t user_column, size_t time_column) {
  std::map<std::string_view, Ticks> latest;
  size_t steps = 0;
  for (const TextRow& row : rows) {
    if (std::max(user_column, time_column) >= row.size()) continue;
    const std::optional<Ticks> time = ParseTicks(row[time_column]);
    if (!time) continue;
    const auto [entry, added] = latest.try_emplace(row[user_column], *time);
    if (std::exchange(entry->second, *time) > *time) return 0;
    steps += added ? 0 : 1;
  }
  return steps;
}

}  // namespace reckv::bench
