#include "runtime/transfer/read_queue.h"

#include <algorithm>

namespace reckv {
namespace {

constexpr Duration kStarvation = std::chrono::milliseconds(100);
constexpr uint64_t kStepBytesPerBackgroundByte = 7;

}  // namespace

const std::shared_ptr<StepReads>& ReadQueue::QueuesOf(const LoadProgress& step, size_t tier) {
  if (steps_.empty() || steps_.back()->step != step.step) {
    steps_.push_back(std::make_shared<StepReads>(
        StepReads{.step = step.step, .schedule = step.schedules[tier], .served = step.asked}));
  }
  return steps_.back();
}

// A prefetch that a step has taken over has a turn in that step's queue.
FetchPtr ReadQueue::Front(FetchQueue& queue, bool background) {
  for (; !queue.empty(); queue.pop_front()) {
    FetchPtr fetch = queue.front().lock();
    if (fetch && !fetch->ended() && !(background && fetch->step)) return fetch;
  }
  return nullptr;
}

std::optional<ReadQueue::Turn> ReadQueue::Next(const Limits& limits, Time now) {
  if (FetchPtr fetch = Front(background_, /*background=*/true); !fetch) {
    starved_since_.reset();
    owed_to_steps_ = 0;
  } else {
    if (!starved_since_) starved_since_ = now;
    const bool starved = now - *starved_since_ >= kStarvation;
    if (limits.has_page && (limits.steps_are_waiting ? starved && owed_to_steps_ == 0
                                                     : starved || limits.may_read_ahead)) {
      return Turn{std::move(fetch), &background_};
    }
  }

  for (auto step = steps_.begin(); step != steps_.end();) {
    FetchPtr fresh = Front((*step)->fresh, /*background=*/false);
    if (fresh && limits.has_page) return Turn{std::move(fresh), &(*step)->fresh};
    if (FetchPtr started = Front((*step)->started, /*background=*/false)) {
      return Turn{std::move(started), &(*step)->started};
    }
    step = fresh ? std::next(step) : steps_.erase(step);
  }
  return std::nullopt;
}

void ReadQueue::Take(const Turn& turn, uint64_t bytes, const Limits& limits, Time now) {
  turn.queue->pop_front();
  if (turn.queue != &background_) {
    owed_to_steps_ -= std::min(owed_to_steps_, bytes);
  } else if (limits.steps_are_waiting) {
    owed_to_steps_ = kStepBytesPerBackgroundByte * bytes;
  } else {
    starved_since_ = now;
  }
}

std::vector<FetchPtr> ReadQueue::Waiting(bool with_background) const {
  std::vector<FetchPtr> waiting;
  const auto add = [&](const FetchQueue& queue) {
    for (const std::weak_ptr<Fetch>& turn : queue) {
      if (FetchPtr fetch = turn.lock(); fetch && !fetch->ended())
        waiting.push_back(std::move(fetch));
    }
  };
  for (const std::shared_ptr<StepReads>& step : steps_) {
    add(step->fresh);
    add(step->started);
  }
  if (with_background) add(background_);
  return waiting;
}

}  // namespace reckv
