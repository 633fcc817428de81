#include "base/quote.h"

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace reckv {

std::string Quote(std::string_view text) {
  constexpr size_t kMaxBytes = 80;
  const std::string shown(text.substr(0, kMaxBytes));
  // Escaping every byte outside ASCII also reveals no-break spaces and typographic dashes.
  return absl::StrCat("\"", absl::CHexEscape(shown), text.size() > kMaxBytes ? "...\"" : "\"");
}

}  // namespace reckv
