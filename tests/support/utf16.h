#pragma once

#include <string>
#include <string_view>

namespace reckv {

// Little-endian, without a byte-order mark.
inline std::string AsciiToUtf16(std::string_view ascii) {
  std::string wide;
  for (const char letter : ascii) wide += {letter, '\0'};
  return wide;
}

}  // namespace reckv
