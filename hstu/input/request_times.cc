#include "hstu/input/request_times.h"

#include <algorithm>
#include <functional>
#include <queue>
#include <span>
#include <string>
#include <vector>

#include "base/status.h"

namespace reckv {
namespace {

// In seconds this is the year 5138, and in milliseconds it is 1973.
constexpr int64_t kTimeLimit = 100'000'000'000;
// An event that is at most so far behind an earlier one is only slightly late.
constexpr int64_t kLateSeconds = int64_t{30} * 60;
// A history that only steps back is newest first if it does so by more than this in all.
constexpr int64_t kFallSeconds = int64_t{15} * 60;
// So many events of a long history may come from a clock that is wrong by any amount.
constexpr size_t kMostStrays = 8;
// The request's clock may be so far behind that of the events.
constexpr int64_t kSkewSeconds = int64_t{24} * 60 * 60;

bool IsSeconds(int64_t time) { return time > -kTimeLimit && time < kTimeLimit; }

Status WrongUnit(const std::string& field, int64_t time) {
  const char* unit = time < 0                        ? "no date"
                     : time < kTimeLimit * 1'000     ? "milliseconds"
                     : time < kTimeLimit * 1'000'000 ? "microseconds"
                                                     : "nanoseconds";
  return InvalidArgument("%s is %d, which looks like %s; give Unix seconds", field, time, unit);
}

// Counts the events that are far behind more than `strays` earlier ones.
size_t CountFarBehind(std::span<const int64_t> times, size_t strays) {
  std::priority_queue<int64_t, std::vector<int64_t>, std::greater<>> latest;
  size_t count = 0;
  for (const int64_t time : times) {
    count += latest.size() > strays && latest.top() - time > kLateSeconds;
    latest.push(time);
    if (latest.size() > strays + 1) latest.pop();
  }
  return count;
}

// A reversed history shows in its steps, however brief it is. A shuffled one, or one whose days or
// pages were joined newest first, shows in how many of its events are far behind earlier ones.
Status CheckOrder(std::span<const int64_t> times) {
  size_t steps_back = 0;
  size_t steps_on = 0;
  for (size_t i = 1; i < times.size(); ++i) {
    steps_back += times[i] < times[i - 1];
    steps_on += times[i] > times[i - 1];
  }
  if (steps_back == 0) return {};
  const int64_t fall = times.front() - times.back();
  const bool only_falls =
      steps_on == 0 && fall > kFallSeconds && (steps_back > 1 || times.size() <= 3);
  const bool reversed = only_falls || (fall > 0 && steps_back > 2 * (steps_on + 1));

  const size_t fifth = std::max<size_t>(times.size() / 5, 1);
  const size_t strays = std::min(fifth, kMostStrays);
  const size_t far_behind = CountFarBehind(times, strays);
  if (!reversed && far_behind <= (fall > 0 ? strays : fifth)) return {};
  return InvalidArgument(
      "timestamps run from %d to %d, and %d of the %d events are out of order; sort the history "
      "oldest first",
      times.front(), times.back(), std::max(steps_back, far_behind), times.size());
}

}  // namespace

Status CheckTimes(size_t events, std::span<const int64_t> times, std::optional<int64_t> time) {
  if (times.size() != events) {
    return InvalidArgument(
        "timestamps has %d values for %d events; this model uses time, so give one for each, in "
        "Unix seconds",
        times.size(), events);
  }
  if (const auto found = std::ranges::find_if_not(times, IsSeconds); found != times.end())
    return WrongUnit(Formatted("timestamps[%d]", found - times.begin()), *found);
  if (time && !IsSeconds(*time)) return WrongUnit("time", *time);
  if (times.empty()) return {};
  RECKV_RETURN_IF_ERROR(CheckOrder(times));
  if (time && times.back() - *time > kSkewSeconds) {
    return InvalidArgument(
        "time is %d, over a day before the last event at %d; give the request's own time in Unix "
        "seconds, or leave it out",
        *time, times.back());
  }
  return {};
}

void SetTimes(const ModelConfig& config, std::span<const int64_t> times,
              std::optional<int64_t> time, PreparedRequest& request) {
  if (!config.uses_time()) return;
  request.timestamps = times;
  request.now = time.value_or(times.empty() ? 0 : times.back());
}

}  // namespace reckv
