#include "base/quote.h"

#include <algorithm>
#include <bit>
#include <cstdint>

#include "absl/strings/escaping.h"

namespace reckv {
namespace {

// The length of the UTF-8 character that starts `text`, if it is beyond ASCII and plain to see;
// else 0. No-break spaces, typographic dashes and the like are often the very fault, and so are
// not.
size_t VisibleCharacterBytes(std::string_view text) {
  const size_t bytes = std::countl_one(static_cast<uint8_t>(text.front()));
  if (bytes < 2 || bytes > std::min<size_t>(text.size(), 4)) return 0;
  uint32_t code = static_cast<uint8_t>(text.front()) & (0x7FU >> bytes);
  for (const char tail : text.substr(1, bytes - 1)) {
    if ((tail & 0xC0) != 0x80) return 0;
    code = code << 6 | (tail & 0x3F);
  }
  const auto within = [&](uint32_t first, uint32_t last) { return code >= first && code <= last; };
  const bool shortest = code >= (bytes == 2 ? 0x80 : bytes == 3 ? 0x800 : 0x10000);
  const bool hidden = within(0x80, 0xBF) || within(0x2000, 0x206F) || code == 0x2212 ||
                      code == 0x3000 || within(0xD800, 0xF8FF) || within(0xFE00, 0xFEFF) ||
                      within(0xFFF0, 0xFFFF) || code >= 0x40000;
  return shortest && !hidden ? bytes : 0;
}

}  // namespace

std::string HideCredentials(std::string_view text) {
  const size_t scheme = text.find("://");
  const size_t at = text.rfind('@');
  if (scheme == std::string_view::npos || at == std::string_view::npos || at < scheme) {
    return std::string(text);
  }
  return std::string(text.substr(0, scheme)).append("://***").append(text.substr(at));
}

std::string Quote(std::string_view text) {
  constexpr size_t kMaxBytes = 80;
  // A URL may turn up wherever a flag or a key was mistyped.
  const std::string safe = HideCredentials(text);
  std::string quoted = "\"";
  size_t escaped_from = 0;
  size_t at = 0;
  const auto escape = [&] {
    quoted += absl::CHexEscape(safe.substr(escaped_from, at - escaped_from));
  };
  while (at < std::min(safe.size(), kMaxBytes)) {
    const size_t bytes = VisibleCharacterBytes(std::string_view(safe).substr(at));
    if (bytes > 0) {
      escape();
      quoted.append(safe, at, bytes);
      escaped_from = at + bytes;
    }
    at += std::max<size_t>(bytes, 1);
  }
  escape();
  return quoted + (at < safe.size() ? "...\"" : "\"");
}

}  // namespace reckv
