// The names of columns: how --columns gives them, and what those in a header say of their roles.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "reckv/status.h"

namespace reckv::bench {

enum Role : uint8_t { kUserColumn, kItemColumn, kActionColumn, kTimeColumn };
inline constexpr std::array kRoles = {kUserColumn, kItemColumn, kActionColumn, kTimeColumn};
inline constexpr std::array<std::string_view, 4> kRoleNames = {"user", "item", "action", "time"};

using Header = std::span<const std::string>;

// For each role: a column's name, its number from 1, "none", or nothing to have it detected. The
// item may also be "N-": every cell from that one on.
using ColumnChoices = std::array<std::string, kRoleNames.size()>;

// Takes the text of --columns.
Result<ColumnChoices> ParseColumnChoices(const std::string& text);
bool IsColumnName(const std::string& choice);
// From 0, if the choice is a number.
std::optional<size_t> ColumnNumber(const std::string& choice);
// The choice that names a column, in a form for which a shell needs no quotes.
std::string SpellColumn(Header header, size_t column);

// By its exact name, or else ignoring case, punctuation and a type such as ":token".
std::optional<size_t> FindColumn(Header header, std::string_view name);

// The column whose name is the likeliest of those that leave no doubt of `role`, such as "userId"
// or "sequence_item_ids". It is never `except`.
std::optional<size_t> ColumnNamedAs(Header header, Role role, std::optional<size_t> except = {});

// The columns named, with one prefix, for a year, a month, a day and any finer parts; or none.
std::vector<size_t> ColumnsOfTimeParts(Header header);
// Whether the column is named for a day, and the header has no sign that days are parts of dates.
bool IsDayCount(Header header, std::string_view name);

// For a name that ColumnNamedAs does not know for the user or the item. The weightiest is first.
struct IdHints {
  bool possible;  // It names nothing else, such as a price or a basket.
  bool noun;      // It mentions the role.
  bool key;       // It ends as the name of an id does.
};
IdHints HintsAtId(std::string_view name, Role role);

// These are for names that only hint, and leave the values to decide.
bool HintsAtTime(std::string_view name);
bool HintsAtDuration(std::string_view name);
bool HintsAtAction(std::string_view name);
bool HintsAtList(std::string_view name);
// Such as "release_date" or "order_id", whose values may look like an event's time.
bool HintsAtOtherThanEventTime(std::string_view name);

// Whether a cell is a word for what users do, such as "click".
bool IsActionWord(std::string_view cell);

// KuaiRand's flags, which stand in for an action. Bit 0 comes first.
inline constexpr std::array kMaskNames = {"isclick",   "islike", "isfollow", "iscomment",
                                          "isforward", "ishate", "longview", "isprofileenter"};

}  // namespace reckv::bench
