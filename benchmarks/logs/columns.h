// Chooses the column for each role. Where it has doubts it refuses or warns, and gives the
// --columns that would settle them.
#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "benchmarks/logs/column_names.h"
#include "benchmarks/logs/column_values.h"
#include "benchmarks/logs/times.h"
#include "reckv/status.h"

namespace reckv::bench {

struct Columns {
  std::string Describe(Header header) const;

  std::array<std::optional<size_t>, kRoleNames.size()> of;  // The user and the item are set.
  // In place of an action column: the column and the bit of each of KuaiRand's flags.
  std::vector<std::pair<size_t, int>> mask;
  // Beside a date, its time of day. Beside a year, its month, its day and perhaps finer parts.
  std::vector<size_t> rest_of_time;

  // A row may hold many events: as lists in its cells, or as all its cells from the item's on.
  char list_separator = 0;
  bool items_to_the_end = false;

  bool actions_are_numbers = false;
  bool times_are_dates = false;
  TimeFormat date_order = TimeFormat::kAuto;  // If the first rows allow only one.
  std::string other_user;                     // The --columns to try if the user is missing.
};

// `rows` are the first ones below the header, which may be empty. The usual row has `width` cells.
Result<Columns> ChooseColumns(Header header, std::span<const TextRow> rows, size_t width,
                              const ColumnChoices& choices);

}  // namespace reckv::bench
