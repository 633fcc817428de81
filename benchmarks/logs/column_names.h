// What a column's name says of its role.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace reckv::bench {

enum Role : uint8_t { kUserColumn, kItemColumn, kActionColumn, kTimeColumn };
inline constexpr std::array<std::string_view, 4> kRoleNames = {"user", "item", "action", "time"};

using Header = std::span<const std::string>;

// By its exact name, or else ignoring case, punctuation and a type such as ":token".
std::optional<size_t> FindColumn(Header header, std::string_view name);

// The column whose name is the likeliest of those that leave no doubt of `role`, such as "userId"
// or "sequence_item_ids". It is never `except`.
std::optional<size_t> ColumnNamedAs(Header header, Role role, std::optional<size_t> except = {});

// These are for names that only hint, and leave the values to decide.
bool HintsAtTime(std::string_view name);
bool HintsAtPartOfTime(std::string_view name);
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
