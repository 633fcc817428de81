#include "benchmarks/logs/columns.h"

#include <algorithm>
#include <functional>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/config/nearest_name.h"
#include "base/log.h"
#include "base/quote.h"
#include "base/status.h"

namespace reckv::bench {
namespace {

using Column = std::optional<size_t>;

constexpr auto kAllEqual = [](const ColumnValues&) { return 0; };
constexpr const char* kLinePerUserHint =
    " (or, if a line is a user and their items, --columns user=1,item=2-)";

std::string Show(Header header, size_t column) {
  return header.empty() || header[column].empty() ? absl::StrCat("column ", column + 1)
                                                  : Quote(header[column]);
}

class ColumnChooser {
 public:
  ColumnChooser(Header header, std::span<const TextRow> rows, size_t width,
                const ColumnChoices& choices)
      : header_(header), rows_(rows), width_(width), choices_(choices) {}

  Result<Columns> Choose() && {
    RECKV_RETURN_IF_ERROR(TakeChoices());
    for (const Role role : {kUserColumn, kItemColumn}) Guess(role, ColumnNamedAs(header_, role));
    Survey();
    if (could_be_line_per_user_ && all_[0].pairs)
      return InvalidArgument(
          "a colon joins each user to an item; mend that with: sed 's/:/,/' FILE");
    if (header_.empty() && (found_.items_to_the_end || found_.list_separator != 0)) {
      for (const Role role : {kUserColumn, kItemColumn}) Guess(role, role);
    }
    if (!found_.items_to_the_end) {
      GuessAction();
      GuessTime();
    }
    RECKV_RETURN_IF_ERROR(GuessIds());
    if (found_.items_to_the_end) return found_;
    if (const Column time = found_.of[kTimeColumn]) ReadTimeForm(*time);
    if (header_.empty()) GuessByPlace();
    if (const Column other = ColumnNamedAs(header_, kUserColumn, found_.of[kUserColumn]))
      found_.other_user = Advice(other, kUserColumn);
    found_.actions_are_numbers =
        found_.of[kActionColumn] && all_[*found_.of[kActionColumn]].numbers;
    for (const ColumnValues& column : all_) WarnOf(column);
    return found_;
  }

 private:
  bool IsOpen(Role role) const { return choices_[role].empty(); }
  bool IsFree(size_t column) const {
    return column < width_ && std::ranges::count(found_.of, column) == 0 &&
           std::ranges::count(found_.rest_of_time, column) == 0;
  }

  // A guess gives way to a choice, and to an earlier guess.
  void Guess(Role role, Column column) {
    if (IsOpen(role) && !found_.of[role] && column && IsFree(*column)) found_.of[role] = column;
  }

  // Gives the first of the free columns that pass and have the highest `rank`.
  Column Best(const auto& passes, const auto& rank) const {
    Column best;
    for (const ColumnValues& column : all_) {
      if (IsFree(column.index) && std::invoke(passes, column) &&
          (!best || rank(column) > rank(all_[*best])))
        best = column.index;
    }
    return best;
  }
  Column First(const auto& passes) const { return Best(passes, kAllEqual); }

  // The whole flag for what has been found, since it will replace any that the caller gave.
  std::string Advice(Column other = {}, Role other_role = kUserColumn) const {
    std::vector<std::string> pairs;
    for (const Role role : kRoles) {
      const Column column = other && role == other_role ? other : found_.of[role];
      const std::string choice = column ? SpellColumn(header_, *column) : choices_[role];
      if (!choice.empty()) pairs.push_back(std::string(kRoleNames[role]) + "=" + choice);
    }
    return "--columns " + absl::StrJoin(pairs, ",");
  }

  Status TakeChoices() {
    for (const Role role : kRoles) {
      const std::string& choice = choices_[role];
      Column& column = found_.of[role];
      column = IsColumnName(choice) ? FindColumn(header_, choice) : ColumnNumber(choice);
      if (IsColumnName(choice) && !column) {
        if (!header_.empty())
          return UnknownName("column", choice,
                             std::vector<std::string_view>(header_.begin(), header_.end()));
        return InvalidArgument("--columns names %s, but there is no header; give numbers",
                               Quote(choice));
      }
      if (column >= width_)
        return InvalidArgument("--columns has %s, but a row has %d cells; count from 1", choice,
                               width_);
    }
    found_.items_to_the_end =
        ColumnNumber(choices_[kItemColumn]) && choices_[kItemColumn].ends_with('-');
    return {};
  }

  // Finds how many events a row holds, and what its columns look like. A line is a user and their
  // items if lines differ in length more than a few bad rows would, or are longer than a table's.
  void Survey() {
    constexpr size_t kWidestTable = 8;
    const size_t item = found_.of[kItemColumn].value_or(1);
    if (!found_.items_to_the_end && (found_.of[kItemColumn] || header_.empty()))
      found_.list_separator =
          FindListSeparator(rows_, item, !header_.empty() && HintsAtList(header_[item]));
    // Empty columns at the end spare the guesses by place a check of the width.
    for (size_t index = 0; index < width_ + kRoles.size(); ++index)
      all_.push_back(ColumnValues::Of(header_, rows_, index, found_.list_separator));
    could_be_line_per_user_ =
        header_.empty() && width_ > 1 && found_.list_separator == 0 &&
        all_[0].distinct == rows_.size() && std::ranges::all_of(choices_, &std::string::empty) &&
        !First(&ColumnValues::looks_like_time) && !First(&ColumnValues::fractions);
    const bool ragged =
        3 * std::ranges::count(rows_, width_, &TextRow::size) <= 2 * std::ssize(rows_);
    const bool wide = std::min(width_, rows_.size()) > kWidestTable &&
                      !First(&ColumnValues::small_numbers) && !First(&ColumnValues::has_words);
    found_.items_to_the_end |= could_be_line_per_user_ && (ragged || wide);
  }

  void GuessAction() {
    Guess(kActionColumn, ColumnNamedAs(header_, kActionColumn));
    for (int bit = 0; bit < std::ssize(kMaskNames); ++bit) {
      const Column column = FindColumn(header_, kMaskNames[bit]);
      if (column && IsOpen(kActionColumn) && !found_.of[kActionColumn])
        found_.mask.emplace_back(*column, bit);
    }
    if (!found_.mask.empty()) return;
    Guess(kActionColumn, First([](const ColumnValues& column) {
            return column.action_words || (HintsAtAction(column.name) && column.could_be_action());
          }));
  }

  // Ids can resemble times or row numbers. They are neither if the file would then lack a user, or
  // an item that is no rating.
  bool HasIdsBeside(size_t index) const {
    int ids = 0;
    for (const ColumnValues& other : all_)
      ids += other.index != index && other.could_be_id() && !other.time_numbers &&
             (ids == 0 || !other.small_numbers());
    return ids >= 2;
  }

  bool CouldBeEventTime(const ColumnValues& column) const {
    return column.looks_like_time() && !HintsAtOtherThanEventTime(column.name) &&
           (column.dates || !header_.empty() || column.index > 1 || HasIdsBeside(column.index));
  }

  // Times that count from their own start show it by rising. Prices may rise by chance.
  bool Rises(size_t index) const {
    const size_t steps = CountRisingSteps(rows_, found_.of[kUserColumn].value_or(0), index);
    return steps >= (all_[index].fractions ? 8U : 1U);
  }

  // Where names do not tell, a year stands before its month and day, or after them. Only a day
  // beyond the twelfth, or days in order after their month, differ from months and ratings.
  std::vector<size_t> FindPartsOfTime() const {
    std::vector<size_t> parts = ColumnsOfTimeParts(header_);
    if (!parts.empty() && all_[parts[0]].are_years()) return parts;
    for (size_t year = 2; year < width_; ++year) {
      if (!all_[year].are_years() || HintsAtOtherThanEventTime(all_[year].name)) continue;
      for (const size_t day : {year - 2, year - 1, year + 2}) {
        const size_t month = day > year ? year + 1 : 2 * year - 3 - day;
        if (std::min(day, month) > 1 && IsFree(day) && IsFree(month) &&
            all_[month].are_within(1, 12) && all_[day].are_within(1, 31) &&
            (all_[day].high > 12 || (day > year && all_[day].sorted)))
          return {year, month, day};
      }
    }
    return {};
  }

  void GuessTime() {
    const Column named = ColumnNamedAs(header_, kTimeColumn);
    const Column best =
        Best([&](const ColumnValues& column) { return CouldBeEventTime(column); },
             [&](const ColumnValues& column) {
               const bool placed = header_.empty() && (column.dates || column.index > 1);
               return std::tuple(column.index == named, placed || HintsAtTime(column.name),
                                 column.distinct);
             });
    const std::vector<size_t> parts = FindPartsOfTime();
    if (best && HintsAtTime(all_[*best].name)) Guess(kTimeColumn, best);
    if (!best && !parts.empty()) Guess(kTimeColumn, parts[0]);
    Guess(kTimeColumn, named);  // It may count from any start, and so may a fourth and last column.
    Guess(kTimeColumn, best);
    const bool fourth =
        all_[2].could_be_action() && all_[3].numbers && !all_[3].fractions && all_[4].distinct == 0;
    if (header_.empty() && (fourth || Rises(3))) Guess(kTimeColumn, 3);
    // To choose one part of a date is to choose them all.
    if (std::ranges::count(parts, found_.of[kTimeColumn]) == 0 || found_.list_separator != 0)
      return;
    found_.of[kTimeColumn] = parts[0];
    found_.rest_of_time.assign(parts.begin() + 1, parts.end());
  }

  // Ids that neither a name nor their usual place confirms are only suggested.
  Status GuessIds() {
    const auto known = found_.of;
    for (const Role role : {kUserColumn, kItemColumn}) {
      const auto could_be = [&](const ColumnValues& column) {
        const auto [possible, noun, key] = HintsAtId(column.name, role);
        const bool rating = known[kUserColumn] && !noun && column.are_ratings();
        return column.could_be_id() && (header_.empty() || key || (possible && !rating)) &&
               !(column.row_numbers && HasIdsBeside(column.index));
      };
      Guess(role, Best(could_be, [&](const ColumnValues& column) {
              const auto [possible, noun, key] = HintsAtId(column.name, role);
              const bool placed = header_.empty() && column.index <= role;
              return std::tuple(possible, noun, key, role == kUserColumn && column.reviewers,
                                !column.are_ratings() || (placed && column.index == 0), placed,
                                !column.has_missing,
                                role == kItemColumn && !header_.empty() ? column.distinct : 0);
            }));
    }
    auto& [user, item, action, time] = found_.of;
    // Small numbers that come first are a few users, and no ratings.
    if (!known[kUserColumn] && !known[kItemColumn] && item && item < user &&
        all_[*item].are_ratings())
      std::swap(user, item);
    for (const Role role : {kUserColumn, kItemColumn}) {
      if (known[role] || (header_.empty() && found_.of[role] == size_t{role})) continue;
      return InvalidArgument(
          "no column is known to hold the %s; the first row is %s; %s%s",
          std::string(kRoleNames[role]),
          Quote(absl::StrJoin(header_.empty() && !rows_.empty() ? rows_[0] : header_, ",")),
          user && item ? "name the columns, most likely with " + Advice()
                       : "give each event a row with a user and an item, or name them in --columns",
          could_be_line_per_user_ ? kLinePerUserHint : "");
    }
    return {};
  }

  // No values show which of two ids is the user's, so the log always says what was taken.
  void GuessByPlace() {
    const bool large = all_[2].numbers && !all_[2].small_numbers();
    if (large && Rises(2)) Guess(kTimeColumn, 2);
    if (all_[2].could_be_action() && (!large || found_.of[kTimeColumn] == 3U))
      Guess(kActionColumn, 2);
    Guess(kActionColumn, First(&ColumnValues::are_ratings));
    if (std::ranges::none_of(choices_, &std::string::empty) || rows_.empty()) return;
    const Column unused = First(&ColumnValues::distinct);
    const ColumnValues& action = all_[found_.of[kActionColumn].value_or(width_)];
    std::string doubt = unused ? absl::StrCat(", and column ", *unused + 1, " is not used") : "";
    for (const Role role : {kUserColumn, kItemColumn}) {
      if (!action.small_numbers() && !action.has_words && IsOpen(role) &&
          all_[role].are_ratings() && (role == kItemColumn || HasIdsBeside(0)))
        absl::StrAppend(&doubt, ", though the ", std::string(kRoleNames[role]), "s may be ratings");
    }
    if (absl::StrJoin(rows_[0], "").find_first_of("0123456789") == std::string::npos)
      doubt += ", though the first row may be one";
    reckv::Log(doubt.empty() ? LogLevel::kInfo : LogLevel::kWarning,
               absl::StrCat("there is no header", doubt, "; the order is taken to be ", Advice(),
                            ", so change that if, say, the item comes first",
                            could_be_line_per_user_ ? kLinePerUserHint : ""));
  }

  void ReadTimeForm(size_t time) {
    found_.times_are_dates = !all_[time].numbers || !found_.rest_of_time.empty();
    if (!found_.times_are_dates) return;
    bool whole_days = found_.list_separator == 0 && found_.rest_of_time.size() <= 2;
    KnownDays with_day_first;
    KnownDays with_month_first;
    for (const TextRow& row : rows_) {
      if (time >= row.size()) continue;
      whole_days &= row[time].find(':') == std::string::npos;
      const bool day_first = ParseDate(row[time], TimeFormat::kDayFirst, with_day_first).ok();
      if (found_.date_order == TimeFormat::kAuto &&
          day_first != ParseDate(row[time], TimeFormat::kMonthFirst, with_month_first).ok())
        found_.date_order = day_first ? TimeFormat::kDayFirst : TimeFormat::kMonthFirst;
    }
    const Column clock = First([&](const ColumnValues& column) {
      return column.clocks && (header_.empty() || HintsAtTime(column.name)) &&
             !HintsAtDuration(column.name);
    });
    if (clock && whole_days) found_.rest_of_time.push_back(*clock);
  }

  // A day of the month or an hour of the day comes round again, and so orders no events. Beside the
  // time that is used, only a finer one is a surprise.
  void WarnOf(const ColumnValues& column) const {
    constexpr Ticks kLargestPartOfTime = 2400;
    const auto& [user, item, action, time] = found_.of;
    if (column.rounded_ids && (column.index == user || column.index == item)) {
      LogWarning(
          "a spreadsheet has rounded the ids in %s, so some may have merged; export them as text",
          Show(header_, column.index));
    }
    if (!IsOpen(kTimeColumn) || !IsFree(column.index)) return;
    const bool days = !column.looks_like_time() && IsDayCount(header_, column.name);
    const bool counts = !time && (days || HintsAtTime(column.name)) &&
                        !HintsAtDuration(column.name) && !HintsAtOtherThanEventTime(column.name) &&
                        (column.high > (days ? 31 : kLargestPartOfTime) || Rises(column.index));
    if (counts || (CouldBeEventTime(column) && (!time || column.distinct > all_[*time].distinct))) {
      LogWarning("%s looks like a time, but is not used; to order events by it, give %s%s",
                 Show(header_, column.index), Advice(column.index, kTimeColumn),
                 days ? " --time-format days" : "");
    }
  }

  const Header header_;
  const std::span<const TextRow> rows_;
  const size_t width_;
  const ColumnChoices& choices_;
  std::vector<ColumnValues> all_;
  bool could_be_line_per_user_ = false;
  Columns found_;
};

}  // namespace

std::string Columns::Describe(Header header) const {
  std::vector<std::string> parts;
  for (const Role role : kRoles) {
    std::string& part = parts.emplace_back(std::string(kRoleNames[role]) + " ");
    if (of[role]) part += (header.empty() ? "in " : "") + Show(header, *of[role]);
    if (!of[role]) part += role == kActionColumn && !mask.empty() ? "a mask of flags" : "none";
    if (role == kItemColumn && items_to_the_end) part += " and all after it";
    if (role == kItemColumn && list_separator != 0) part += " as lists";
  }
  for (const size_t column : rest_of_time) parts.back() += " with " + Show(header, column);
  return absl::StrJoin(parts, ", ");
}

Result<Columns> ChooseColumns(Header header, std::span<const TextRow> rows, size_t width,
                              const ColumnChoices& choices) {
  return ColumnChooser(header, rows, width, choices).Choose();
}

}  // namespace reckv::bench
