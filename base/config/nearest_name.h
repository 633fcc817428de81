// For messages of the form `unknown key "x"; did you mean y?`.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/quote.h"
#include "base/status.h"

namespace reckv {

// The remedy for an unknown name: "did you mean y?" if one of `known` is a likely slip away,
// ignoring case and the difference between '-' and '_'. Else "use a, b or c" among few names.
std::string SuggestName(std::string_view name, std::span<const std::string_view> known);

// "a, b or c".
std::string ListNames(std::span<const std::string_view> names);

// `unknown <kind> "<name>"`, with SuggestName's remedy.
inline Status UnknownName(std::string_view kind, std::string_view name,
                          std::span<const std::string_view> known) {
  return InvalidArgument("unknown %s %s; %s", std::string(kind), Quote(name),
                         SuggestName(name, known));
}

// The row of `table` that has this `name`.
template <typename Table>
auto FindByName(std::string_view kind, std::string_view name, const Table& table)
    -> Result<const typename Table::value_type*> {
  for (const auto& row : table) {
    if (row.name == name) return &row;
  }
  std::vector<std::string_view> known;
  known.reserve(table.size());
  for (const auto& row : table) known.push_back(row.name);
  return UnknownName(kind, name, known);
}

}  // namespace reckv
