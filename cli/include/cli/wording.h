// The library's ways of wording an error, for programs that cannot include its internal headers.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "reckv/status.h"

namespace reckv::cli {

// Ends a program with status 2.
Status BadInput(std::string message);
// Ends a program with status 1.
Status Failure(std::string message);

// A user's text in quotes, on one line, and cut short if long.
std::string Quote(std::string_view text);
// "a, b or c".
std::string ListNames(std::span<const std::string_view> names);
// `unknown <kind> "<name>"`, with the nearest of `known`.
Status UnknownName(std::string_view kind, std::string_view name,
                   std::span<const std::string_view> known);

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

}  // namespace reckv::cli
