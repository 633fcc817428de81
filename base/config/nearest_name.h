// For messages of the form `unknown key "x"; did you mean y?`.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace reckv {

// The remedy for an unknown name: "did you mean y?" if one of `known` is a likely slip away,
// ignoring case and the difference between '-' and '_'. Else "use a, b or c" among few names.
std::string SuggestName(std::string_view name, std::span<const std::string_view> known);

// "a, b or c".
std::string ListNames(std::span<const std::string_view> names);

}  // namespace reckv
