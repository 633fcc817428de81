#include "benchmarks/logs/columns.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/config/nearest_name.h"
#include "base/log.h"
#include "base/quote.h"
#include "base/status.h"
#include "benchmarks/logs/cells.h"

namespace reckv::bench {
namespace {

using Column = std::optional<size_t>;

constexpr size_t kMostActions = 64;

std::string Show(Header header, size_t column) {
  return header.empty() ? absl::StrCat("column ", column + 1) : Quote(header[column]);
}

class ColumnChooser {
 public:
  ColumnChooser(Header header, std::span<const TextRow> rows, size_t width,
                const ColumnChoices& choices)
      : header_(header), rows_(rows), width_(width), choices_(choices), values_(width) {}

  Result<Columns> Choose() && {
    RECKV_RETURN_IF_ERROR(TakeChoices());
    if (header_.empty()) {
      RECKV_RETURN_IF_ERROR(GuessByPlace());
    } else {
      GuessByName();
    }
    for (const Role role : {kUserColumn, kItemColumn}) {
      if (!found_.of[role])
        return Doubt("no column is known to hold the " + std::string(kRoleNames[role]));
    }
    if (found_.items_to_the_end) return found_;
    WarnOfOddValues();
    if (const Column action = found_.of[kActionColumn])
      found_.actions_are_words = !ValuesOf(*action).numbers;
    if (const Column time = found_.of[kTimeColumn]) ReadTimeForm(*time);
    WarnOfUnusedTimes();
    return found_;
  }

 private:
  bool IsOpen(Role role) const { return choices_[role].empty(); }
  bool IsFree(size_t column) const { return std::ranges::count(found_.of, column) == 0; }

  const ColumnValues& ValuesOf(size_t column) {
    std::optional<ColumnValues>& values = values_[column];
    return values ? *values
                  : values.emplace(ColumnValues::Of(rows_, column, found_.list_separator));
  }

  Status TakeChoices() {
    for (size_t role = 0; role < choices_.size(); ++role) {
      const std::string& choice = choices_[role];
      Column& column = found_.of[role];
      column = IsColumnName(choice) ? FindColumn(header_, choice) : ColumnNumber(choice);
      if (IsColumnName(choice) && !column) {
        if (header_.empty())
          return InvalidArgument("--columns names %s, but there is no header; give numbers",
                                 Quote(choice));
        return UnknownName("column", choice,
                           std::vector<std::string_view>(header_.begin(), header_.end()));
      }
      if (column >= width_) {
        return InvalidArgument("--columns has %s, but a row has %d cells; count from 1", choice,
                               width_);
      }
    }
    found_.items_to_the_end =
        ColumnNumber(choices_[kItemColumn]) && choices_[kItemColumn].ends_with('-');
    return {};
  }

  // A guess gives way to a choice.
  void Guess(Role role, Column column) {
    if (IsOpen(role) && !found_.of[role] && column && *column < width_ && IsFree(*column))
      found_.of[role] = column;
  }

  void FindLists() {
    const Column item = found_.of[kItemColumn];
    if (item)
      found_.list_separator =
          FindListSeparator(rows_, *item, !header_.empty() && HintsAtList(header_[*item]));
    if (found_.list_separator != 0) std::ranges::fill(values_, std::nullopt);
  }

  // The first free column that passes.
  Column FindFree(const auto& passes) {
    for (size_t column = 0; column < width_; ++column) {
      if (IsFree(column) && passes(column, ValuesOf(column))) return column;
    }
    return std::nullopt;
  }

  // Gives the free column that passes and has the most distinct values.
  Column MostVaried(const auto& passes) {
    Column most;
    for (size_t column = 0; column < width_; ++column) {
      if (IsFree(column) && passes(column) &&
          (!most || ValuesOf(column).distinct > ValuesOf(*most).distinct))
        most = column;
    }
    return most;
  }

  void GuessByName() {
    for (const Role role : {kUserColumn, kItemColumn}) Guess(role, ColumnNamedAs(header_, role));
    if (const Column other = ColumnNamedAs(header_, kUserColumn, found_.of[kUserColumn]))
      found_.other_user = SpellColumn(header_, *other);
    FindLists();

    const Column named_time = ColumnNamedAs(header_, kTimeColumn);
    if (named_time && ValuesOf(*named_time).looks_like_time()) Guess(kTimeColumn, named_time);
    Guess(kTimeColumn, MostVaried([&](size_t column) {
            return CouldBeEventTime(column) && HintsAtTime(header_[column]);
          }));
    Guess(kTimeColumn, named_time);  // It may count from any start.
    Guess(kTimeColumn, MostVaried([&](size_t column) { return CouldBeEventTime(column); }));

    Guess(kActionColumn, ColumnNamedAs(header_, kActionColumn));
    if (found_.of[kActionColumn] || !IsOpen(kActionColumn)) return;
    for (int bit = 0; bit < std::ssize(kMaskNames); ++bit) {
      if (const Column column = FindColumn(header_, kMaskNames[bit]))
        found_.mask.push_back({*column, bit});
    }
    if (!found_.mask.empty()) return;
    Guess(kActionColumn, FindFree([&](size_t column, const ColumnValues& values) {
            return !values.has_missing && !values.looks_like_time() &&
                   (values.action_words ||
                    (HintsAtAction(header_[column]) && values.distinct <= kMostActions));
          }));
  }

  bool CouldBeItem(size_t column) {
    const ColumnValues& values = ValuesOf(column);
    return values.could_be_id() && !values.row_numbers && !values.time_numbers &&
           !ColumnNamedAs(header_.subspan(column, 1), kUserColumn);
  }

  bool CouldBeEventTime(size_t column) {
    return (header_.empty() || !HintsAtOtherThanEventTime(header_[column])) &&
           ValuesOf(column).looks_like_time();
  }

  // Each line has a user of its own, and they differ in length more than a few bad rows would,
  // or are longer than a table's.
  bool IsLinePerUser() {
    constexpr size_t kWidestTable = 8;
    const auto usual = std::ranges::count(rows_, width_, &TextRow::size);
    const bool ragged = 3 * usual <= 2 * std::ssize(rows_);
    const auto flags = [](size_t /*column*/, const ColumnValues& values) {
      return values.small_numbers || !values.numbers;
    };
    return CouldBeLinePerUser() &&
           (ragged || (width_ > kWidestTable && rows_.size() > kWidestTable && !FindFree(flags)));
  }

  bool CouldBeLinePerUser() {
    if (!header_.empty() || !std::ranges::all_of(choices_, &std::string::empty)) return false;
    for (size_t column = 0; column < width_; ++column) {
      if (ValuesOf(column).looks_like_time() || ValuesOf(column).fractions) return false;
    }
    return ValuesOf(0).distinct == rows_.size();
  }

  Status GuessByPlace() {
    found_.items_to_the_end |= IsLinePerUser();
    Guess(kUserColumn, 0);
    Guess(kItemColumn, 1);
    if (found_.items_to_the_end) {
      const auto joined = [](const TextRow& row) {
        const size_t colon = row[0].find(':');
        return colon != std::string::npos && ParseDecimal(row[0].substr(0, colon)) &&
               ParseDecimal(row[0].substr(colon + 1));
      };
      if (!IsOpen(kItemColumn) || rows_.empty() || !std::ranges::all_of(rows_, joined)) return {};
      return InvalidArgument(
          "%s seems to join a user and an item; separate them, as with: sed 's/:/,/' FILE",
          Quote(rows_[0][0]));
    }
    FindLists();
    if (width_ == 3) {
      const ColumnValues& third = ValuesOf(2);
      Guess(third.dates || (third.numbers && !third.small_numbers) ? kTimeColumn : kActionColumn,
            2);
    }
    Guess(kActionColumn, 2);
    Guess(kTimeColumn, 3);
    for (const Role role : {kUserColumn, kItemColumn, kActionColumn, kTimeColumn}) {
      const Column column = found_.of[role];
      if (!IsOpen(role) || !column) continue;
      if (const char* const instead = Objection(role, *column)) {
        return Doubt(
            absl::StrFormat("there is no header, and column %d, which would be the %s, holds %s",
                            *column + 1, std::string(kRoleNames[role]), instead));
      }
    }
    return {};
  }

  // What a column holds that its role would not, or null.
  const char* Objection(Role role, size_t column) {
    const ColumnValues& values = ValuesOf(column);
    const Column time = found_.of[kTimeColumn];
    if (role != kTimeColumn) {
      // Ids can be as large as times, so only the lack of a better time counts against them.
      const bool has_time = time && ValuesOf(*time).looks_like_time();
      if (values.dates || values.clocks || (values.time_numbers && !has_time)) return "times";
      if (role != kActionColumn && values.fractions) return "fractions";
      if (role != kActionColumn && values.action_words) return "actions";
      if (role == kItemColumn && values.reviewers && !ValuesOf(0).reviewers)
        return "Amazon's reviewers";
      const bool many_events = found_.list_separator != 0;
      return role == kUserColumn && values.row_numbers && width_ > 2 && !many_events ? "row numbers"
                                                                                     : nullptr;
    }
    if (values.looks_like_time() || values.distinct == 0) return nullptr;
    if (!values.numbers) return "no times";
    if (FindFree(
            [](size_t /*column*/, const ColumnValues& other) { return other.looks_like_time(); }))
      return "no times, though another column does";
    // Times that count from their own start show it by rising. A fourth column of whole numbers is
    // one by convention.
    constexpr size_t kStepsToTrustFractions = 8;
    const size_t steps = CountRisingSteps(rows_, found_.of[kUserColumn].value_or(0), column);
    const bool trusted =
        values.fractions ? steps >= kStepsToTrustFractions : steps > 0 || width_ == 4;
    return trusted ? nullptr : "numbers that may be prices or counts";
  }

  // The likeliest roles by the values, for all that are still open.
  Status Doubt(const std::string& cause) {
    if (header_.empty()) {
      for (size_t role = 0; role < found_.of.size(); ++role) {
        if (choices_[role].empty()) found_.of[role].reset();
      }
    }
    Guess(kTimeColumn, FindFree([](size_t, const ColumnValues& values) { return values.dates; }));
    for (size_t column = width_; column-- > 0;) {
      if (ValuesOf(column).time_numbers && width_ > 2) Guess(kTimeColumn, column);
    }
    Guess(kActionColumn,
          FindFree([](size_t, const ColumnValues& values) { return values.action_words; }));
    Guess(kUserColumn,
          FindFree([](size_t, const ColumnValues& values) { return values.reviewers; }));
    if (!header_.empty() && found_.of[kUserColumn])
      Guess(kItemColumn, MostVaried([&](size_t column) { return CouldBeItem(column); }));
    for (const bool strict : {true, false}) {
      for (const Role role : {kUserColumn, kItemColumn}) {
        Guess(role, FindFree([&](size_t, const ColumnValues& values) {
                return !strict || (values.could_be_id() && !values.row_numbers);
              }));
      }
    }
    Guess(kActionColumn, FindFree([](size_t, const ColumnValues& values) {
            return values.small_numbers && !values.row_numbers && values.distinct > 1;
          }));

    std::vector<std::string> pairs;
    for (size_t role = 0; role < kRoleNames.size(); ++role) {
      const Column column = found_.of[role];
      pairs.push_back(absl::StrCat(std::string(kRoleNames[role]), "=",
                                   column ? SpellColumn(header_, *column) : "none"));
    }
    const Header first = !header_.empty() || rows_.empty() ? header_ : rows_.front();
    return InvalidArgument(
        "%s; the first row is %s; name the columns, most likely with --columns %s%s", cause,
        Quote(absl::StrJoin(first, ",")), absl::StrJoin(pairs, ","),
        CouldBeLinePerUser()
            ? " (or, if a line is a user and their items, --columns user=1,item=2-)"
            : "");
  }

  void WarnOfOddValues() {
    for (const Role role : {kUserColumn, kItemColumn}) {
      if (const size_t column = found_.of[role].value_or(0); ValuesOf(column).rounded_ids) {
        LogWarning(
            "a spreadsheet has rounded the ids in %s, so some may have merged; export them as text",
            Show(header_, column));
      }
    }
    if (!header_.empty()) return;
    if (const Column action = found_.of[kActionColumn];
        action && IsOpen(kActionColumn) && ValuesOf(*action).prices) {
      LogWarning(
          "column %d is taken for the action, though it may be a price; if so, give --columns "
          "action=none",
          *action + 1);
    }
    const auto words = [](const std::string& cell) {
      return cell.find_first_of("0123456789") == std::string::npos;
    };
    const auto same_user = [&](const TextRow& row) { return row[0] == rows_[0][0]; };
    if (rows_.size() > 1 && rows_[0].size() > 1 && std::ranges::all_of(rows_[0], words) &&
        std::ranges::count_if(rows_, same_user) == 1) {
      LogWarning(
          "the first row is taken for an event; if it is a header, name its columns in --columns");
    }
  }

  void ReadTimeForm(size_t time) {
    found_.times_are_dates = !ValuesOf(time).numbers;
    if (!found_.times_are_dates) return;
    bool whole_days = true;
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
    if (!whole_days || found_.list_separator != 0) return;
    found_.clock = FindFree([&](size_t column, const ColumnValues& values) {
      return values.clocks &&
             (header_.empty() || ColumnNamedAs(header_.subspan(column, 1), kTimeColumn));
    });
  }

  // One that is no finer than a time of the usual name, or than the caller's choice, is no
  // surprise.
  void WarnOfUnusedTimes() {
    const Column used = found_.of[kTimeColumn];
    if (used && !IsOpen(kTimeColumn)) return;
    const bool usual = used && (header_.empty() || used == ColumnNamedAs(header_, kTimeColumn));
    for (size_t column = 0; column < width_; ++column) {
      const ColumnValues& values = ValuesOf(column);
      const bool hinted = !header_.empty() && (values.numbers || values.clocks) &&
                          !HintsAtDuration(header_[column]) &&
                          (HintsAtTime(header_[column]) || HintsAtPartOfTime(header_[column]));
      const bool timelike =
          used ? CouldBeEventTime(column) : values.dates || hinted || CouldBeEventTime(column);
      if (!IsFree(column) || !timelike ||
          (usual && values.distinct <= ValuesOf(used.value_or(0)).distinct))
        continue;
      LogWarning(
          "%s looks like a time, but is not used; to order events by it, give --columns time=%s",
          Show(header_, column), SpellColumn(header_, column));
    }
  }

  const Header header_;
  const std::span<const TextRow> rows_;
  const size_t width_;
  const ColumnChoices& choices_;
  std::vector<std::optional<ColumnValues>> values_;
  Columns found_;
};

}  // namespace

std::string Columns::Describe(Header header) const {
  std::vector<std::string> parts;
  for (size_t role = 0; role < of.size(); ++role) {
    const Column column = of[role];
    const bool masked = role == kActionColumn && !mask.empty();
    std::string& part = parts.emplace_back(std::string(kRoleNames[role]) + " ");
    part += column   ? (header.empty() ? "in " : "") + Show(header, *column)
            : masked ? "a mask of flags"
                     : "none";
    if (role == kItemColumn && items_to_the_end) part += " and all after it";
    if (role == kItemColumn && list_separator != 0) part += " as lists";
    if (role == kTimeColumn && clock) part += " with " + Show(header, *clock);
  }
  return absl::StrJoin(parts, ", ");
}

Result<Columns> ChooseColumns(Header header, std::span<const TextRow> rows, size_t width,
                              const ColumnChoices& choices) {
  return ColumnChooser(header, rows, width, choices).Choose();
}

}  // namespace reckv::bench
