#pragma once

#include <charconv>
#include <cstdint>
#include <optional>
#include <string_view>

namespace reckv {

// Gives the number that all of `text` spells, as std::from_chars reads it.
template <typename Number>
std::optional<Number> ParseAll(std::string_view text) {
  Number value{};
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || stop != text.data() + text.size()) return std::nullopt;
  return value;
}

// An id has 64 bits and may be signed or not, so -1 and 18446744073709551615 are the same.
inline std::optional<int64_t> ParseId(std::string_view text) {
  if (text.starts_with('-')) return ParseAll<int64_t>(text);
  return ParseAll<uint64_t>(text);
}

}  // namespace reckv
