#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "runtime/transfer/upload.h"

namespace reckv {

// Decides whose read a link gets next. Steps go first, each in the order of its arrival, so a later
// step never upsets an earlier one's plan. But a link that steps keep busy gives one byte in eight
// to the background, or Flush would never end.
class ReadQueue {
 public:
  struct Limits {
    bool has_page;           // A host page is available.
    bool steps_are_waiting;  // Steps wait for this link, even if their reads are all in flight.
    bool may_read_ahead;
  };
  struct Turn {
    FetchPtr fetch;
    FetchQueue* queue;
  };

  // The queues of `step` at this link, which belongs to `tier`.
  const std::shared_ptr<StepReads>& QueuesOf(const LoadProgress& step, size_t tier);
  // Queues the fetch of a prefetch, a probe or a spare step, which is read in one piece.
  void AddBackground(const FetchPtr& fetch) { background_.push_back(fetch); }
  bool HasBackground() { return Front(background_, /*background=*/true) != nullptr; }

  std::optional<Turn> Next(const Limits& limits, Time now);
  // Records that the turn's fetch has started a read of `bytes`.
  void Take(const Turn& turn, uint64_t bytes, const Limits& limits, Time now);

  // Every fetch that waits for a turn, or only those of steps.
  std::vector<FetchPtr> Waiting(bool with_background) const;

 private:
  static FetchPtr Front(FetchQueue& queue, bool background);

  std::deque<std::shared_ptr<StepReads>> steps_;
  FetchQueue background_;
  // Since when the background has had to give way, and the bytes that steps get before it reads.
  std::optional<Time> starved_since_;
  uint64_t owed_to_steps_ = 0;
};

}  // namespace reckv
