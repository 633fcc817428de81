#include "benchmarks/logs/events.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/match.h"
#include "base/log.h"
#include "base/quote.h"
#include "base/status.h"
#include "benchmarks/logs/cells.h"

namespace reckv::bench {
namespace {

constexpr size_t kUsersAtOnce = 64;
constexpr double kMaxAction = 1e30;

std::string_view CellAt(RowCells cells, size_t column) {
  return column < cells.size() ? cells[column] : "";
}

// The unit that puts a time between 1973 and 5138.
double TicksPerSecondOf(Ticks time) {
  double ticks = 1;
  while (time / ticks >= 1e11 && ticks < 1e9) ticks *= 1000;
  return ticks;
}

double InferTicksPerSecond(const std::deque<Event>& events) {
  std::vector<Ticks> sample;
  for (size_t i = 0; i < events.size(); i += events.size() / 1000 + 1)
    sample.push_back(std::abs(events[i].time));
  std::ranges::sort(sample);
  const Ticks typical = sample[sample.size() / 2];
  const double ticks = TicksPerSecondOf(typical);
  const auto in_another_unit = [&](const Event& event) {
    return TicksPerSecondOf(event.time) != ticks && IsPlausibleTime(event.time);
  };
  if (!IsPlausibleTime(typical)) {
    LogWarning("the times are no dates, so their unit is a guess; set it with --time-format");
  } else if (const auto others = std::ranges::count_if(events, in_another_unit); others > 0) {
    LogWarning("%d times seem to be in another unit, and so out of order; convert them", others);
  }
  return ticks;
}

}  // namespace

EventCollector::EventCollector(const LogLayout& layout, const EventChecks& checks,
                               TimeFormat time_format)
    : layout_(layout),
      columns_(layout.columns),
      checks_(checks),
      time_format_(time_format == TimeFormat::kAuto ? columns_.date_order : time_format),
      log_{.has_actions = columns_.of[kActionColumn] || !columns_.mask.empty(),
           .has_times = columns_.of[kTimeColumn].has_value()} {}

Status EventCollector::AddRow(RowCells cells, std::string_view text) {
  RECKV_RETURN_IF_ERROR(SplitRow(cells, text));
  const size_t before = size();
  for (size_t i = 0; i < values_[kItemColumn].size(); ++i) {
    const Result<Event> event = ReadEvent(i, cells, text);
    if (!event.ok()) log_.events.resize(before);
    RECKV_RETURN_IF_ERROR(event.status());
    log_.events.push_back(*event);
  }
  const int64_t user = ParseId(values_[kUserColumn].front());
  user_indexes_.prefetch(user);
  pending_users_.insert(pending_users_.end(), size() - before, user);
  if (pending_users_.size() >= kUsersAtOnce) IndexUsers();
  return {};
}

Status EventCollector::SplitRow(RowCells cells, std::string_view text) {
  const auto written = [&] { return cells.size() + layout_.EmptyLastCells(text); };
  if (cells.size() > layout_.filled && written() > layout_.width && !columns_.items_to_the_end) {
    return InvalidArgument(
        "%s has %d cells, not %d; quote a cell that holds the separator%s", Quote(text), written(),
        layout_.width,
        layout_.header.empty()
            ? ", or for a line of items for each user give --columns user=1,item=2-"
            : "");
  }
  for (const Role role : kRoles) {
    const std::optional<size_t> column = columns_.of[role];
    if (!column) continue;
    const std::string_view cell = CellAt(cells, *column);
    std::vector<std::string_view>& values = values_[role];
    if (role == kItemColumn && columns_.items_to_the_end) {
      values.assign(cells.begin() + static_cast<ptrdiff_t>(std::min(*column, cells.size())),
                    cells.end());
    } else if (IsMissing(cell)) {
      // An action may be empty, but a row that ends before its cell is torn or shifted.
      if (role == kUserColumn || written() <= *column) return RefuseMissing(role, text);
      values.assign(1, cell);
    } else if (role == kUserColumn && cell.starts_with('[') && cell.ends_with(']')) {
      return InvalidArgument(
          "the user is the list %s; give each user or each event a row of its own", Quote(cell));
    } else if (role == kUserColumn || columns_.list_separator == 0 ||
               (role == kTimeColumn && columns_.times_are_dates && IsDate(cell))) {
      values.assign(1, cell);
    } else {
      SplitListCell(cell, columns_.list_separator, values);
      const bool nested =
          role == kItemColumn && !values.empty() && values[0].find_first_of("([") == 0;
      if (nested || std::ranges::count(values, "...") > 0) {
        return InvalidArgument(
            "the list %s is nested, or was cut short with \"...\"; save one plain list for each "
            "column, as with .tolist()",
            Quote(cell));
      }
      const size_t items = values_[kItemColumn].size();
      if (values.size() != items && (values.size() != 1 || IsBracketed(cell))) {
        return InvalidArgument("%s has %d items but %d %ss; give one for each item", Quote(text),
                               items, values.size(), std::string(kRoleNames[role]));
      }
    }
  }
  return {};
}

Status EventCollector::RefuseMissing(Role role, std::string_view text) const {
  const bool other = role == kUserColumn && !columns_.other_user.empty();
  return InvalidArgument("%s has no %s in column %d; fill it in%s", Quote(text),
                         std::string(kRoleNames[role]), columns_.of[role].value_or(0) + 1,
                         other ? ", or give " + columns_.other_user : "");
}

Result<Event> EventCollector::ReadEvent(size_t index, RowCells cells, std::string_view text) {
  std::array<std::string_view, kRoleNames.size()> by_role;
  for (const Role role : {kItemColumn, kActionColumn, kTimeColumn}) {
    if (!columns_.of[role]) continue;
    by_role[role] = values_[role][std::min(index, values_[role].size() - 1)];
    if (role != kActionColumn && IsMissing(by_role[role])) return RefuseMissing(role, text);
  }
  Event event = {.time = static_cast<Ticks>(size()), .item = ParseId(by_role[kItemColumn])};
  if (log_.has_times) {
    RECKV_ASSIGN_OR_RETURN(event.time, ReadTime(by_role[kTimeColumn], cells));
  }
  if (checks_.item) RECKV_RETURN_IF_ERROR(checks_.item(event.item, by_role[kItemColumn]));
  if (columns_.of[kActionColumn] && IsMissing(by_role[kActionColumn])) {
    ++missing_actions_;
  } else if (log_.has_actions) {
    RECKV_ASSIGN_OR_RETURN(
        event.action, columns_.mask.empty() ? ReadAction(by_role[kActionColumn]) : ReadMask(cells));
    if (checks_.action) RECKV_RETURN_IF_ERROR(checks_.action(event.action, by_role[kActionColumn]));
  }
  return event;
}

Result<Ticks> EventCollector::ReadTime(std::string_view cell, RowCells cells) {
  std::string joined;
  if (const std::vector<size_t>& rest = columns_.rest_of_time; !rest.empty()) {
    joined = WithoutPointZero(cell);
    const char* mark = rest.size() == 1 ? " " : "-- ::";
    for (const size_t column : rest) {
      if (IsMissing(CellAt(cells, column)))
        return InvalidArgument("the time lacks its part in column %d; fill it in", column + 1);
      joined.append(1, *mark++).append(WithoutPointZero(cells[column]));
    }
    cell = joined;
  } else if (!columns_.times_are_dates) {
    if (const std::optional<Ticks> number = ParseTicks(cell)) return *number;
  }
  Result<Ticks> time = ParseDate(cell, time_format_, known_days_);
  if (columns_.times_are_dates ? !time.ok() && ParseTicks(cell) : time.ok()) {
    return InvalidArgument("the time is %s, but earlier ones are %s; use one form throughout",
                           Quote(cell), time.ok() ? "numbers" : "dates");
  }
  return time;
}

// A word among numbers is more likely a slip than an action.
Result<float> EventCollector::ReadAction(std::string_view cell) const {
  const std::optional<double> number = ParseDecimal(cell);
  const bool word = !number || std::abs(*number) >= kMaxAction;
  if (word && columns_.actions_are_numbers)
    return InvalidArgument("the action is %s, but others are numbers; use one kind", Quote(cell));
  if (word) return -2.0F - static_cast<float>(ParseId(cell) & 0x7FFFFF);
  return static_cast<float>(number.value_or(0) + 0.0);  // The sum turns -0 into 0.
}

Result<float> EventCollector::ReadMask(RowCells cells) const {
  int mask = 0;
  for (const auto& [column, bit] : columns_.mask) {
    const std::string_view cell = CellAt(cells, column);
    const std::optional<double> flag = IsMissing(cell) ? 0 : ParseDecimal(cell);
    if (!flag) return InvalidArgument("%s is %s; give 0 or 1", layout_.header[column], Quote(cell));
    if (*flag != 0) mask |= 1 << bit;
  }
  return static_cast<float>(mask);
}

// In batches, because with millions of users each lookup would wait for memory.
void EventCollector::IndexUsers() {
  auto event = log_.events.end() - std::ssize(pending_users_);
  for (const int64_t user : pending_users_) {
    const auto [entry, added] = user_indexes_.try_emplace(user, log_.users.size());
    if (added) log_.users.push_back(user);
    (event++)->user = entry->second;
  }
  pending_users_.clear();
}

std::string EventCollector::SettleTimes() {
  if (!log_.has_times || columns_.times_are_dates) return "";
  const auto is_date = [](const Event& event) { return ParseCompactDate(event.time).has_value(); };
  const auto is_whole = [](const Event& event) { return event.time == std::trunc(event.time); };
  const std::string name =
      layout_.header.empty() ? "" : layout_.header[columns_.of[kTimeColumn].value_or(0)];
  if (time_format_ >= TimeFormat::kS && time_format_ <= TimeFormat::kNs) {
    log_.ticks_per_second =
        std::pow(1000, static_cast<int>(time_format_) - static_cast<int>(TimeFormat::kS));
  } else if (time_format_ == TimeFormat::kDays ||
             (std::ranges::all_of(log_.events, IsSpreadsheetDay, &Event::time) &&
              !std::ranges::all_of(log_.events, is_whole))) {
    for (Event& event : log_.events) event.time = std::round(event.time * 86400);
    return " in days";
  } else if (std::ranges::all_of(log_.events, is_date)) {
    for (Event& event : log_.events) event.time = ParseCompactDate(event.time).value_or(0);
    return " as digits of a date";
  } else {
    log_.ticks_per_second =
        absl::EndsWithIgnoreCase(name, "_ms") ? 1000 : InferTicksPerSecond(log_.events);
  }
  constexpr std::array kUnits = {" in s", " in ms", " in us", " in ns"};
  return kUnits[std::lround(std::log10(log_.ticks_per_second) / 3)];
}

Log EventCollector::Finish() && {
  IndexUsers();
  const std::string unit = SettleTimes();
  const std::string form =
      layout_.is_json() ? "JSON Lines" : "separator " + Quote(layout_.separator);
  LogInfo("read %d events: %s, %s%s", size(), form, columns_.Describe(layout_.header), unit);
  if (missing_actions_ > 0)
    LogInfo("the action is missing in %d of them, and is taken as 0", missing_actions_);
  if (size() > 1 && log_.users.size() == size()) {
    LogWarning(
        "every user has just one event, so nothing can be reused; if the user or the item is not "
        "as above, give --columns");
  }
  return std::move(log_);
}

}  // namespace reckv::bench
