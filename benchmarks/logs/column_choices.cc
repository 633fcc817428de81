#include "benchmarks/logs/column_choices.h"

#include <algorithm>
#include <cctype>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/config/nearest_name.h"
#include "base/quote.h"
#include "base/status.h"
#include "cli/flags.h"

namespace reckv::bench {

Result<ColumnChoices> ParseColumnChoices(const std::string& text) {
  RECKV_ASSIGN_OR_RETURN(const std::vector<std::string> words, cli::SplitList(text));
  const auto role_of = [](std::string_view word) -> size_t {
    return std::ranges::find(kRoleNames, word) - kRoleNames.begin();
  };
  ColumnChoices choices;
  const bool lists_roles = std::ranges::all_of(words, [&](const std::string& word) {
    return word == "-" || role_of(word) < choices.size();
  });
  if (text.find('=') == std::string::npos && !lists_roles && words.size() == choices.size()) {
    std::ranges::copy(words, choices.begin());
    return choices;
  }
  for (size_t i = 0; i < words.size(); ++i) {
    if (lists_roles && words[i] == "-") continue;
    const std::pair<std::string, std::string> pair =
        absl::StrSplit(words[i], absl::MaxSplits('=', 1));
    const size_t role = role_of(pair.first);
    const std::string choice = lists_roles ? absl::StrCat(i + 1) : pair.second;
    if (role == choices.size() || choice.empty() || !choices[role].empty()) {
      return InvalidArgument(
          "cannot use %s; give each of %s at most once, with a name or a number, as in "
          "user=uid,item=3",
          Quote(words[i]), ListNames(kRoleNames));
    }
    choices[role] = choice;
  }
  if (lists_roles) std::ranges::replace(choices, std::string(), std::string("none"));
  return choices;
}

bool IsColumnName(const std::string& choice) {
  return !choice.empty() && choice != "none" && !ColumnNumber(choice);
}

std::optional<size_t> ColumnNumber(const std::string& choice) {
  size_t number = 0;
  return absl::SimpleAtoi(absl::StripSuffix(choice, "-"), &number) ? std::optional(number - 1)
                                                                   : std::nullopt;
}

std::string SpellColumn(Header header, size_t column) {
  const bool plain = !header.empty() && IsColumnName(header[column]) &&
                     std::ranges::all_of(header[column], [](unsigned char c) {
                       return std::isalnum(c) != 0 || c == '_';
                     });
  return plain ? header[column] : absl::StrCat(column + 1);
}

}  // namespace reckv::bench
