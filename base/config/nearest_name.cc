#include "base/config/nearest_name.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "absl/strings/ascii.h"

namespace reckv {
namespace {

// Bounds the work that a huge name can cause.
constexpr size_t kMaxComparedBytes = 64;
constexpr size_t kMaxListedNames = 12;

char Fold(char c) { return c == '-' ? '_' : absl::ascii_tolower(c); }

// Levenshtein's, a row at a time.
size_t Distance(std::string_view name, std::string_view known) {
  std::vector<size_t> row(known.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : name.substr(0, kMaxComparedBytes)) {
    size_t diagonal = row[0]++;
    for (size_t i = 0; i < known.size(); ++i) {
      const size_t replaced = diagonal + (Fold(letter) == Fold(known[i]) ? 0 : 1);
      diagonal = row[i + 1];
      row[i + 1] = std::min({replaced, row[i] + 1, row[i + 1] + 1});
    }
  }
  return row.back();
}

// A few wrong letters, or a name that lacks its last word or has one too many.
bool IsNear(std::string_view name, std::string_view known) {
  constexpr size_t kShortestStem = 4;
  const size_t distance = Distance(name, known);
  const size_t shorter = std::min(name.size(), known.size());
  return distance <= std::max<size_t>(known.size() >= 4 ? 2 : 1, shorter / 4) ||
         (shorter >= kShortestStem &&
          Distance(name.substr(0, shorter), known.substr(0, shorter)) == 0);
}

}  // namespace

std::string SuggestName(std::string_view name, std::span<const std::string_view> known) {
  std::string_view nearest;
  for (const std::string_view one : known) {
    if (IsNear(name, one) && (nearest.empty() || Distance(name, one) < Distance(name, nearest)))
      nearest = one;
  }
  if (!nearest.empty()) return "did you mean " + std::string(nearest) + "?";
  return known.size() > kMaxListedNames ? "check its spelling, or remove it"
                                        : "use " + ListNames(known);
}

std::string ListNames(std::span<const std::string_view> names) {
  std::string list;
  for (size_t i = 0; i < names.size(); ++i) {
    if (i > 0) list += i + 1 < names.size() ? ", " : " or ";
    list += names[i];
  }
  return list;
}

}  // namespace reckv
