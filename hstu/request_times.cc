#include "hstu/request_times.h"

#include <algorithm>
#include <span>
#include <string>

#include "base/status.h"

namespace reckv {
namespace {

// In seconds this is the year 5138, and in milliseconds it is 1973.
constexpr int64_t kTimeLimit = 100'000'000'000;
// An event that is at most so far behind an earlier one is only slightly late.
constexpr int64_t kLateSeconds = int64_t{30} * 60;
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

// A reversed history shows in its steps, however brief it is. A shuffled one, or one whose pages
// were joined newest first, shows in how many of its events are far behind an earlier one.
Status CheckOrder(std::span<const int64_t> times) {
  size_t steps_back = 0;
  size_t steps_on = 0;
  size_t far_behind = 0;
  int64_t latest = times.front();
  for (size_t i = 1; i < times.size(); ++i) {
    steps_back += times[i] < times[i - 1];
    steps_on += times[i] > times[i - 1];
    far_behind += latest - times[i] > kLateSeconds;
    latest = std::max(latest, times[i]);
  }
  const bool reversed = times.back() < times.front() && steps_back > 2 * (steps_on + 1);
  if (!reversed && 2 * far_behind < times.size()) return {};
  return InvalidArgument(
      "timestamps run from %d to %d, and %d of the %d events are out of order; sort the history "
      "oldest first",
      times.front(), times.back(), std::max(steps_back, far_behind), times.size());
}

}  // namespace

Status CheckTimes(const Request& request) {
  const std::span<const int64_t> times = request.timestamps;
  if (times.size() != request.items.size()) {
    return InvalidArgument(
        "timestamps has %d values for %d events; this model uses time, so give one for each, in "
        "Unix seconds",
        times.size(), request.items.size());
  }
  if (const auto found = std::ranges::find_if_not(times, IsSeconds); found != times.end())
    return WrongUnit(absl::StrFormat("timestamps[%d]", found - times.begin()), *found);
  if (request.time && !IsSeconds(*request.time)) return WrongUnit("time", *request.time);
  if (times.empty()) return {};
  RECKV_RETURN_IF_ERROR(CheckOrder(times));
  if (request.time && times.back() - *request.time > kSkewSeconds) {
    return InvalidArgument(
        "time is %d, over a day before the last event at %d; give the request's own time in Unix "
        "seconds, or leave it out",
        *request.time, times.back());
  }
  return {};
}

}  // namespace reckv
