// Finds a log's separator, header and columns from its first lines.
#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "reckv/status.h"

namespace reckv::bench {

enum Role : uint8_t { kUserColumn, kItemColumn, kActionColumn, kTimeColumn };
inline constexpr std::array<std::string_view, 4> kRoleNames = {"user", "item", "action", "time"};

// For each role: a column's name, its number from 1, "none", or nothing to have it detected.
using ColumnChoices = std::array<std::string, kRoleNames.size()>;

// The text of --columns.
Result<ColumnChoices> ParseColumnChoices(const std::string& text);

struct LogLayout {
  struct MaskBit {
    size_t column;
    int bit;
  };

  std::string_view separator;
  size_t first_row = 0;             // Among the lines given; before it are titles and the header.
  std::vector<std::string> header;  // Empty if there is none.
  size_t width = 0;                 // Cells in a row, at most.
  std::array<std::optional<size_t>, kRoleNames.size()> columns;  // The user and the item are set.
  std::vector<MaskBit> mask;  // In place of an action column: KuaiRand's flags.

  std::string Describe() const;
};

// `lines` must not be empty.
Result<LogLayout> DetectLayout(std::span<const std::string> lines, const ColumnChoices& choices);

}  // namespace reckv::bench
