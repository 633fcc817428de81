// Finds a log's separator, header and columns from its first lines.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "benchmarks/logs/columns.h"
#include "benchmarks/logs/json_rows.h"
#include "reckv/status.h"

namespace reckv::bench {

struct LogLayout {
  bool is_json() const { return separator.empty(); }
  // The splitter drops the empty cells that end a line, but each shows that the row has a column.
  size_t EmptyLastCells(std::string_view line) const;

  std::string_view separator;
  size_t titles = 0;                // So many lines come before the header.
  size_t first_row = 0;             // The index of the line after the titles and the header.
  std::vector<std::string> header;  // Empty if there is none.
  size_t width = 0;                 // Cells in a row, at most.
  size_t filled = 0;                // So many of those are named, or usually have a value.
  Columns columns;
};

// One of `lines` must have text. If they are JSON, `json` learns their keys.
Result<LogLayout> DetectLayout(std::span<const std::string> lines, const ColumnChoices& choices,
                               JsonRows& json);

}  // namespace reckv::bench
