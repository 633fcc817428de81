#include "benchmarks/workload/schedule.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/machine.h"
#include "base/status.h"

namespace reckv::bench {

Status RepeatCalls(int calls_per_visit, uint64_t max_calls, Workload& workload) {
  constexpr double kSecondsBetweenCalls = 10;
  constexpr uint64_t kBytesPerCall = 4 * sizeof(Visit);  // With the sort, and the figures of a run.
  if (calls_per_visit == 1) return {};
  std::vector<Visit>& visits = workload.visits;
  const uint64_t count = visits.size() * calls_per_visit;
  if (const uint64_t most = std::min<uint64_t>(AvailableMemoryBytes() / kBytesPerCall, UINT32_MAX);
      count > most) {
    return ResourceExhausted(
        "--calls-per-visit %d makes %d calls, but there is room for %d; lower it, or give "
        "--max-requests",
        calls_per_visit, count, most);
  }
  std::vector<Visit> calls(count);
  // A visit's calls end before its user's next visit, so that a history never shrinks.
  std::vector<double> next_visit(size_t{1} + std::ranges::max(visits, {}, &Visit::user).user,
                                 HUGE_VAL);
  for (size_t index = visits.size(); index-- > 0;) {
    const Visit& visit = visits[index];
    const double room = std::exchange(next_visit[visit.user], visit.seconds) - visit.seconds;
    const double gap =
        workload.has_times ? std::min(kSecondsBetweenCalls, room / calls_per_visit) : 0;
    for (int call = 0; call < calls_per_visit; ++call)
      (calls[index * calls_per_visit + call] = visit).seconds += call * gap;
  }
  if (workload.has_times) std::ranges::stable_sort(calls, {}, &Visit::seconds);
  calls.resize(std::min(count, max_calls));
  visits = std::move(calls);
  workload.facts.requests = visits.size();
  workload.facts.calls_per_visit = calls_per_visit;
  return {};
}

void PlaceReleases(double hours, double rate, Workload& workload) {
  // A request at the very time of a release gets the new weights, however the division rounds.
  const double period = hours * 3600 * (1 - 1e-14);
  double passed = 0;
  uint32_t release = 0;  // It skips those that no request meets.
  for (size_t index = 0; index < workload.visits.size(); ++index) {
    Visit& visit = workload.visits[index];
    const double seconds = workload.has_times ? visit.seconds : index / rate;
    const double before = std::exchange(passed, std::floor(seconds / period));
    visit.release = release += passed > before ? 1 : 0;
  }
  workload.facts.release_hours = hours;
  workload.facts.releases = static_cast<uint64_t>(std::min(passed, 1e18));
}

}  // namespace reckv::bench
