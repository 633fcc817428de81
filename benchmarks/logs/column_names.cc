#include "benchmarks/logs/column_names.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/config/nearest_name.h"
#include "base/quote.h"
#include "base/status.h"
#include "cli/flags.h"

namespace reckv::bench {
namespace {

// Words are as Plain spells them, with a space between two.

// Whole names, the likeliest first.
constexpr std::array<const char*, kRoleNames.size()> kUsualNames = {
    "userid user uid visitorid customerid reviewerid memberid accountid clientid steamid useid",
    "itemid item movieid videoid productid iid asin parentasin trackid songid articleid bookid "
    "businessid contentid movie product appid aid iteid",
    "action actionid actiontype rating eventtype event behavior behaviortype behaviour overall "
    "stars score label click",
    "timestamp timestampms timems time ts datetime eventtime unixreviewtime unixtime createdat "
    "date"};

// Any of these names a user or an item, with any of kAffixes around it.
constexpr std::array<const char*, kRoleNames.size()> kNouns = {
    "user customer visitor reviewer member shopper buyer listener viewer account person household "
    "subscriber player reader student learner guest consumer cust profile session client "
    "用户 客户 会话 ユーザー ユーザ 사용자",
    "item movie video product track song article book business content sku isbn stockcode news "
    "anime game recipe venue poi goods offer listing artist 商品 物品 视频 电影 歌曲 アイテム "
    "상품",
    "", ""};
constexpr const char* kAffixes =
    "sequence seq list history hist fixed clicked events interactions uuid index idx id key code "
    "unique pseudo name title hash token number num no s 编号 名称 序列";

constexpr const char* kTimeWords =
    "time date stamp epoch when created 时间 日期 日時 時間 시간 zeit datum fecha";
constexpr const char* kOtherTimeWords =
    "release publish upload birth regist signup joined expir duration price amount phone zip isbn "
    "count";
constexpr const char* kOtherIdWords =
    "order basket invoice transaction receipt store shop seller brand categ tag genre country city "
    "price amount quantity weight count rating score unnamed";
constexpr const char* kDurationWords = "watch play dwell elapsed spent stay read";
constexpr const char* kActionWords =
    "action rating grade behavio eventtype eventname feedback stars 行为 评分 動作 評価";
constexpr const char* kNotActionWords =
    "count num avg average mean total transaction fraction upgrade";
constexpr const char* kListWords = "seq list hist ids items 序列";
constexpr const char* kVerbs =
    "click clicks view pv cart carts addtocart buy purchase order orders transaction fav favorite "
    "like dislike share play skip watch listen impression";

// "User ID" and "user_id:token" are both "userid".
std::string Plain(std::string_view name) {
  std::string plain;
  for (const char letter : name.substr(0, name.find(':'))) {
    const bool ascii = static_cast<unsigned char>(letter) < 0x80;
    if (absl::ascii_isalnum(letter) || !ascii) plain += absl::ascii_tolower(letter);
  }
  return plain;
}

auto WordsOf(const char* words) { return absl::StrSplit(words, ' ', absl::SkipEmpty()); }

bool Mentions(const std::string& plain, const char* words) {
  const auto all = WordsOf(words);
  return std::any_of(all.begin(), all.end(),
                     [&](absl::string_view word) { return absl::StrContains(plain, word); });
}

bool IsAffixes(absl::string_view text) {
  const auto all = WordsOf(kAffixes);
  while (!text.empty()) {
    const auto affix = std::find_if(
        all.begin(), all.end(), [&](absl::string_view one) { return absl::StartsWith(text, one); });
    if (affix == all.end()) return false;
    text.remove_prefix(affix->size());
  }
  return true;
}

// "created_at" and "createdAt" both end in the word "at".
bool EndsInWord(std::string_view name, std::string_view word) {
  name = name.substr(0, name.find(':'));
  if (name.size() <= word.size() || !Plain(name).ends_with(word)) return Plain(name) == word;
  const size_t start = name.size() - word.size();
  return !absl::ascii_isalpha(name[start - 1]) || absl::ascii_isupper(name[start]);
}

}  // namespace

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
  const auto plain = [](char letter) { return absl::ascii_isalnum(letter) || letter == '_'; };
  const std::string name = header.empty() ? "" : header[column];
  return IsColumnName(name) && std::ranges::all_of(name, plain) ? name : absl::StrCat(column + 1);
}

std::optional<size_t> FindColumn(Header header, std::string_view name) {
  auto found = std::ranges::find(header, name);
  if (found == header.end()) found = std::ranges::find(header, Plain(name), Plain);
  return found == header.end() ? std::nullopt : std::optional<size_t>(found - header.begin());
}

std::optional<size_t> ColumnNamedAs(Header header, Role role, std::optional<size_t> except) {
  std::vector<std::string> plain(header.size());
  std::ranges::transform(header, plain.begin(), Plain);
  if (except && !plain.empty()) plain[*except].clear();
  for (const absl::string_view name : WordsOf(kUsualNames[role])) {
    if (const auto found = std::find(plain.begin(), plain.end(), name); found != plain.end())
      return found - plain.begin();
  }
  for (const absl::string_view noun : WordsOf(kNouns[role])) {
    for (size_t column = 0; column < plain.size(); ++column) {
      const absl::string_view name = plain[column];
      const size_t at = name.find(noun);
      if (at != absl::string_view::npos && IsAffixes(name.substr(0, at)) &&
          IsAffixes(name.substr(at + noun.size())))
        return column;
    }
  }
  // A path such as "events.item_id" may be known by its end.
  std::vector<std::string> ends;
  for (const std::string& name : header) ends.push_back(name.substr(name.rfind('.') + 1));
  return std::ranges::equal(ends, header) ? std::nullopt : ColumnNamedAs(ends, role, except);
}

bool HintsAtTime(std::string_view name) {
  return Mentions(Plain(name), kTimeWords) ||
         std::ranges::any_of(std::array{"ts", "at", "dt", "t"},
                             [&](const char* word) { return EndsInWord(name, word); });
}

IdHints HintsAtId(std::string_view name, Role role) {
  const std::string plain = Plain(name);
  const bool noun = Mentions(plain, kNouns[role]);
  const bool other_noun = Mentions(plain, kNouns[role == kUserColumn ? kItemColumn : kUserColumn]);
  return {.possible = !plain.empty() && !Mentions(plain, kOtherIdWords) && (noun || !other_noun),
          .noun = noun,
          .key = plain.ends_with("id") || plain.ends_with("key")};
}

std::vector<size_t> ColumnsOfTimeParts(Header header) {
  for (const std::string& name : header) {
    if (!EndsInWord(name, "year") || HintsAtOtherThanEventTime(name)) continue;
    const std::string prefix(absl::StripSuffix(Plain(name), "year"));
    std::vector<size_t> parts;
    for (const char* const word : {"year", "month", "day", "hour", "minute", "second"}) {
      const std::optional<size_t> part = FindColumn(header, prefix + word);
      if (!part) break;
      parts.push_back(*part);
    }
    if (parts.size() >= 3) return parts;
  }
  return {};
}

bool IsDayCount(Header header, std::string_view name) {
  const auto recurs = [](const std::string& other) {
    return Mentions(Plain(other), "month ofday");
  };
  return EndsInWord(name, "day") && std::ranges::none_of(header, recurs);
}

bool HintsAtDuration(std::string_view name) { return Mentions(Plain(name), kDurationWords); }

bool HintsAtAction(std::string_view name) {
  const std::string plain = Plain(name);
  return (Mentions(plain, kActionWords) || plain == "type") && !Mentions(plain, kNotActionWords);
}

// The type counts too, as in "item_id:token_seq".
bool HintsAtList(std::string_view name) {
  return Mentions(absl::AsciiStrToLower(std::string(name)), kListWords);
}

bool HintsAtOtherThanEventTime(std::string_view name) {
  const std::string plain = Plain(name);
  return Mentions(plain, kOtherTimeWords) || (plain.ends_with("id") && !HintsAtTime(name));
}

bool IsActionWord(std::string_view cell) {
  const auto verbs = WordsOf(kVerbs);
  return std::find(verbs.begin(), verbs.end(), Plain(cell)) != verbs.end();
}

}  // namespace reckv::bench
