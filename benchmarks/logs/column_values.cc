#include "benchmarks/logs/column_values.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <map>
#include <set>
#include <utility>

#include "benchmarks/logs/cells.h"

namespace reckv::bench {
namespace {

using Values = std::vector<std::string_view>;

constexpr size_t kElementsFromACell = 16;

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

bool IsPair(std::string_view text) {
  const size_t colon = text.find(':');
  return colon < text.size() && IsCode(text.substr(0, colon)) && IsCode(text.substr(colon + 1));
}

bool IsReviewer(std::string_view text) {
  return text.size() > 10 && text.size() <= 28 && text.starts_with('A') &&
         text.find_first_not_of("0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ") == std::string_view::npos;
}

}  // namespace

ColumnValues ColumnValues::Of(Header header, std::span<const TextRow> rows, size_t column,
                              char list_separator) {
  Values values = CellsOf(rows, column);
  ColumnValues facts = {.index = column, .has_missing = values.size() < rows.size()};
  if (column < header.size()) facts.name = header[column];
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
  facts.has_words = numbers.size() < values.size();
  facts.numbers = !values.empty() && 2 * numbers.size() >= values.size();
  if (!facts.numbers) {
    facts.dates = Mostly(values, IsDate);
    facts.clocks = Mostly(values, IsTimeOfDay);
    facts.pairs = Mostly(values, IsPair);
    facts.reviewers = Mostly(values, IsReviewer);
    facts.action_words =
        !values.empty() && 2 * std::ranges::count_if(values, IsActionWord) > std::ssize(values);
    return facts;
  }
  facts.fractions = !Mostly(numbers, [](Ticks number) { return number == std::trunc(number); });
  facts.rounded_ids = std::ranges::any_of(values, [](std::string_view cell) {
    return cell.find("E+") != std::string_view::npos && ParseDecimal(cell) >= 1e11;
  });
  facts.time_numbers =
      Mostly(numbers, IsPlausibleTime) || (facts.fractions && Mostly(numbers, IsSpreadsheetDay));
  facts.row_numbers = numbers.size() >= 3 && numbers[0] <= 1 &&
                      std::ranges::adjacent_find(
                          numbers, [](Ticks a, Ticks b) { return b != a + 1; }) == numbers.end();
  facts.sorted = std::ranges::is_sorted(numbers);
  std::ranges::sort(numbers);
  facts.low = numbers[numbers.size() / 10];
  facts.high = numbers.rbegin()[std::ssize(numbers) / 10];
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
    Ticks& before = latest.try_emplace(row[user_column], *time).first->second;
    if (before > *time) return 0;
    steps += std::exchange(before, *time) < *time;
  }
  return steps;
}

}  // namespace reckv::bench
