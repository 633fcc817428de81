#include "benchmarks/logs/cells.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "absl/strings/match.h"
#include "base/hash.h"

namespace reckv::bench {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

std::string_view Trim(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \n"), text.size()));
  return text.substr(0, text.find_last_not_of(" \n") + 1);
}

// The first of `marks` that is outside quotes and parentheses.
size_t FindBare(std::string_view text, std::string_view marks) {
  char closer = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    if (closer != 0) {
      if (text[i] == closer) closer = 0;
      if (text[i] == '\\') ++i;
    } else if (marks.find(text[i]) != kNowhere) {
      return i;
    } else if (text[i] == '(') {
      closer = ')';
    } else if ((text[i] == '"' || text[i] == '\'') && (i == 0 || text[i - 1] == ' ')) {
      closer = text[i];
    }
  }
  return kNowhere;
}

std::string_view Unwrap(std::string_view element) {
  for (const std::string_view wrapper : {"np.", "Timestamp("}) {
    if (!element.starts_with(wrapper) || !element.ends_with(')')) continue;
    element.remove_suffix(1);
    element.remove_prefix(element.find('(') + 1);
  }
  const bool quoted = element.size() >= 2 && element.front() == element.back() &&
                      (element.front() == '"' || element.front() == '\'');
  return quoted ? element.substr(1, element.size() - 2) : element;
}

}  // namespace

bool IsBlank(std::string_view line) {
  return line.find_first_not_of(" \t,;|:\"\x1A") == std::string_view::npos;
}

std::optional<double> ParseDecimal(std::string_view cell) {
  if (cell.starts_with('+')) cell.remove_prefix(1);
  if (const std::optional<int64_t> whole = ParseAll<int64_t>(cell)) return *whole;
  std::optional<double> number = ParseAll<double>(cell);
  if (const size_t comma = cell.find(','); !number && comma != kNowhere) {
    std::string with_point(cell);
    with_point[comma] = '.';
    number = ParseAll<double>(with_point);
  }
  return number && std::isfinite(*number) ? number : std::nullopt;
}

std::string_view WithoutPointZero(std::string_view cell) {
  const size_t last = cell.find_last_not_of('0');
  const bool zeros = last != kNowhere && last + 1 < cell.size();
  return zeros && (cell[last] == '.' || cell[last] == ',') ? cell.substr(0, last) : cell;
}

int64_t ParseId(std::string_view cell) {
  const std::string_view digits = WithoutPointZero(cell);
  // "007" and "7" are two names.
  if (digits.size() == 1 || !digits.starts_with('0')) {
    if (const std::optional<int64_t> id = reckv::ParseId(digits)) return *id;
  }
  // As numpy.savetxt writes it. Without the sign, "1e5" may be a name in hexadecimal.
  if (const size_t sign = cell.rfind('+'); sign != kNowhere && sign > 0) {
    const std::optional<double> id = ParseAll<double>(cell);
    if (id && std::abs(*id) <= 0x1p53 && *id == std::trunc(*id)) return static_cast<int64_t>(*id);
  }
  return static_cast<int64_t>(Hash64(std::as_bytes(std::span(cell)), 0));
}

bool IsMissing(std::string_view cell) {
  if (cell.empty()) return true;
  if (cell.front() >= '0' && cell.front() <= '9') return false;
  // In another case these could be names.
  if (cell == "NA" || cell == "None" || cell == "NaT") return true;
  return std::ranges::any_of(std::array{"nan", "null", "n/a", "#n/a", "<na>", "(not set)", "\\n"},
                             [&](const char* word) {
                               return absl::EqualsIgnoreCase({cell.data(), cell.size()}, word);
                             });
}

bool IsBracketed(std::string_view cell) {
  return std::ranges::any_of(std::array{"[]", "()", "{}"}, [&](const char* pair) {
    return cell.starts_with(pair[0]) && cell.ends_with(pair[1]);
  });
}

void SplitListCell(std::string_view cell, char separator, std::vector<std::string_view>& elements) {
  elements.clear();
  if (IsBracketed(cell)) cell = cell.substr(1, cell.size() - 2);
  const std::string_view own = {&separator, 1};
  // A lone date keeps the space before its time.
  const bool spaced =
      separator == ' ' || (FindBare(cell, own) == kNowhere && FindBare(cell, ":") == kNowhere);
  while (!(cell = Trim(cell)).empty()) {
    const size_t end = FindBare(cell, spaced ? " \n" : own);
    elements.push_back(Unwrap(Trim(cell.substr(0, end))));
    cell.remove_prefix(end == kNowhere ? cell.size() : end + 1);
  }
}

}  // namespace reckv::bench
