// The syntax of --columns.
#pragma once

#include <array>
#include <optional>
#include <string>

#include "benchmarks/logs/column_names.h"
#include "reckv/status.h"

namespace reckv::bench {

// For each role: a column's name, its number from 1, "none", or nothing to have it detected. The
// item may also be "N-": every cell from that one on.
using ColumnChoices = std::array<std::string, kRoleNames.size()>;

// The text of --columns.
Result<ColumnChoices> ParseColumnChoices(const std::string& text);

// Whether a choice is a name.
bool IsColumnName(const std::string& choice);

// From 0, if the choice is a number.
std::optional<size_t> ColumnNumber(const std::string& choice);

// The choice that names a column, in a form for which a shell needs no quotes.
std::string SpellColumn(Header header, size_t column);

}  // namespace reckv::bench
