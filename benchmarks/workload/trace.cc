#include "benchmarks/workload/trace.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <memory>
#include <span>
#include <tuple>
#include <utility>

#include "absl/strings/str_join.h"
#include "base/log.h"
#include "base/quote.h"
#include "base/status.h"

namespace reckv::bench {
namespace {

int64_t Fold(const IdTable& table, int64_t id) {
  if (table.Accepts(id) && table.RowOfId(id) != IdTable::kUnlisted) return id;
  return table.IdOfRow(static_cast<int64_t>(static_cast<uint64_t>(id) % table.rows()));
}

// The id that the model has for a value in the log, if it has one.
std::optional<int64_t> ActionId(const Vocabulary& vocabulary, float action) {
  const std::vector<double>& values = vocabulary.config().action_values;
  const IdTable& table = *vocabulary.actions();
  if (!values.empty()) {
    const auto found =
        std::ranges::find(values, action, [](double value) { return static_cast<float>(value); });
    if (found == values.end()) return std::nullopt;
    return table.IdOfRow(found - values.begin());
  }
  if (action != std::trunc(action) || action < 0 || action >= static_cast<double>(table.rows()))
    return std::nullopt;
  return table.IdOfRow(static_cast<int64_t>(action));
}

EventChecks ChecksOf(const Vocabulary& vocabulary) {
  EventChecks checks;
  checks.item = [&items = vocabulary.items()](int64_t item, std::string_view cell) {
    if (items.Accepts(item)) return Status();
    return InvalidArgument(
        "the item is %s, but the model's ids run from 0 to %d; use the model of this log, or "
        "--fold-ids",
        Quote(cell), items.rows() - 1);
  };
  if (vocabulary.actions() == nullptr) return checks;
  checks.action = [&vocabulary](float action, std::string_view cell) {
    if (ActionId(vocabulary, action)) return Status();
    const std::vector<double>& values = vocabulary.config().action_values;
    return InvalidArgument(
        "the action is %s, but the model's are %s; use the model of this log, or --fold-ids",
        cell.empty() ? absl::StrFormat("%g", action) : Quote(cell),
        values.empty() ? absl::StrFormat("0 to %d", vocabulary.actions()->rows() - 1)
                       : Quote(absl::StrJoin(values, " ")));
  };
  return checks;
}

// Each user's events, in time order. Users are numbered in the order of their ids.
class Histories {
 public:
  explicit Histories(Log& log)
      : ticks_per_second_(log.ticks_per_second), events_(log.events.size()) {
    std::vector<uint32_t> next(log.users.size());  // First a count, then the next place to fill.
    for (const Event& event : log.events) ++next[event.user];
    std::vector<std::pair<int64_t, uint32_t>> by_id;
    by_id.reserve(next.size());
    for (const int64_t id : log.users) by_id.emplace_back(id, by_id.size());
    std::ranges::sort(by_id);
    for (const auto& [id, index] : by_id) {
      users_.push_back(id);
      starts_.push_back(starts_.back() + std::exchange(next[index], starts_.back()));
    }
    for (const Event& event : std::exchange(log.events, {})) events_[next[event.user]++] = event;
    for (uint32_t user = 0; user < users(); ++user) {
      const auto own = std::span(events_).subspan(starts_[user], Of(user).size());
      if (!std::ranges::is_sorted(own, {}, &Event::time))
        std::ranges::stable_sort(own, {}, &Event::time);
    }
  }

  uint32_t users() const { return static_cast<uint32_t>(users_.size()); }
  int64_t IdOf(uint32_t user) const { return users_[user]; }
  std::span<const Event> Of(uint32_t user) const {
    return {events_.data() + starts_[user], events_.data() + starts_[user + 1]};
  }

  // From the log's items and actions to the model's ids.
  void Translate(const Vocabulary& vocabulary, bool fold, bool has_actions) {
    const IdTable& items = vocabulary.items();
    size_t unlisted = 0;
    for (Event& event : events_) {
      if (fold) event.item = Fold(items, event.item);
      unlisted += items.RowOfId(event.item) == IdTable::kUnlisted;
    }
    if (unlisted > 0)
      LogWarning("%d events have items that the model does not list; they get the zero vector",
                 unlisted);
    const IdTable* const actions = vocabulary.actions();
    if (actions == nullptr) return;
    action_ids_.reserve(events_.size());
    for (const Event& event : events_) {
      const std::optional<int64_t> id =
          has_actions ? ActionId(vocabulary, event.action) : actions->IdOfRow(0);
      action_ids_.push_back(id ? *id : Fold(*actions, Mix(std::bit_cast<uint32_t>(event.action))));
    }
  }

  // A log has no context, so the user's id stands in for it.
  void Append(const Vocabulary& vocabulary, const Visit& visit, uint32_t first_event,
              Request& request) const {
    request.user = IdOf(visit.user);
    for (size_t table = 0; table < vocabulary.context_tables(); ++table) {
      request.context.push_back(Fold(vocabulary.context(table), request.user));
    }
    const std::span<const Event> own = Of(visit.user);
    for (uint32_t i = first_event; i < visit.events; ++i) request.items.push_back(own[i].item);
    for (uint32_t i = visit.events; i < visit.events + vocabulary.CandidatesOf(visit); ++i) {
      request.candidates.push_back(i < own.size()
                                       ? own[i].item
                                       : vocabulary.items().IdOfRow(static_cast<int64_t>(
                                             Mix(visit.user, i) % vocabulary.items().rows())));
    }
    if (vocabulary.config().uses_time()) {
      for (uint32_t i = first_event; i < visit.events; ++i)
        request.timestamps.push_back(SecondsOf(own[i]));
      request.time = SecondsOf(own[visit.events]);
    }
    if (action_ids_.empty()) return;
    const int64_t* const actions = &action_ids_[starts_[visit.user]];
    request.actions.assign(actions + first_event, actions + visit.events);
  }

 private:
  int64_t SecondsOf(const Event& event) const {
    return static_cast<int64_t>(
        std::clamp<Ticks>(std::floor(event.time / ticks_per_second_), -1e18, 1e18));
  }

  double ticks_per_second_;
  std::vector<int64_t> users_;
  std::vector<uint32_t> starts_ = {0};
  std::vector<Event> events_;
  std::vector<int64_t> action_ids_;  // Beside events_, if the model has actions.
};

// By user, and with Visit::seconds in the log's unit.
std::vector<Visit> CutIntoVisits(const Histories& histories, double gap, uint32_t most_events) {
  std::vector<Visit> visits;
  for (uint32_t user = 0; user < histories.users(); ++user) {
    const std::span<const Event> own = histories.Of(user);
    for (uint32_t i = 0; i < own.size(); ++i) {
      if (i == 0 || own[i].time - own[i - 1].time > gap ||
          visits.back().candidates == most_events) {
        visits.push_back({.user = user, .events = i, .seconds = static_cast<double>(own[i].time)});
      }
      ++visits.back().candidates;
    }
  }
  return visits;
}

// Ties go by the ids, so that the order of users in the file does not matter.
constexpr auto kArrivesEarlier = [](const Visit& a, const Visit& b) {
  return std::tie(a.seconds, a.user, a.events) < std::tie(b.seconds, b.user, b.events);
};

// The digest is a sum, since the order among users comes from the times.
WorkloadFacts FactsOf(const Histories& histories, std::span<const Visit> visits) {
  WorkloadFacts facts = {.requests = visits.size()};
  for (const Visit& visit : visits) {
    facts.events += visit.candidates;
    facts.users += visit.events == 0;
    uint64_t digest = Mix(histories.IdOf(visit.user), visit.events);
    for (const Event& event : histories.Of(visit.user).subspan(visit.events, visit.candidates)) {
      digest = Mix(Mix(digest, event.item), std::bit_cast<uint32_t>(event.action));
    }
    facts.digest += digest;
  }
  return facts;
}

}  // namespace

Result<Workload> ReadTrace(const std::string& path, const TraceOptions& options,
                           const Vocabulary& vocabulary, uint64_t max_requests) {
  EventChecks checks = options.fold_ids ? EventChecks() : ChecksOf(vocabulary);
  if (options.any_items) checks.item = nullptr;
  RECKV_ASSIGN_OR_RETURN(Log log, ReadLog(path, options.log, checks));
  if (vocabulary.config().uses_time() && !log.has_times) {
    return InvalidArgument(
        "%s has no time column, and the model uses time; name one with --columns time=NAME", path);
  }
  const auto histories = std::make_shared<Histories>(log);
  // Without times, a request ends where another user's row comes between.
  const double gap = log.has_times ? options.session_gap_s * log.ticks_per_second : 1;
  Workload workload = {.visits = CutIntoVisits(*histories, gap, options.request_events),
                       .has_times = log.has_times};
  std::vector<Visit>& visits = workload.visits;
  if (max_requests < visits.size()) {
    std::ranges::nth_element(visits, visits.begin() + max_requests, kArrivesEarlier);
    visits.resize(max_requests);
  }
  workload.facts = FactsOf(*histories, visits);  // Before the sort, it reads the events in order.
  workload.facts.skipped_rows = log.skipped_rows;
  std::ranges::sort(visits, kArrivesEarlier);
  const double start = visits.front().seconds;
  for (Visit& visit : visits) {
    visit.seconds = (visit.seconds - start) / log.ticks_per_second;
    if (options.candidates > 0) visit.candidates = options.candidates;
  }
  histories->Translate(vocabulary, options.fold_ids, log.has_actions);
  workload.append = std::bind_front(&Histories::Append, histories, vocabulary);
  return workload;
}

}  // namespace reckv::bench
