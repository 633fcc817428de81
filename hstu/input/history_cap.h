// Chooses the events that the layers see, by Options::max_history_len and history_stride and by the
// model's own rules.
#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "base/units.h"
#include "hstu/weights/weights.h"
#include "reckv/hstu.h"

namespace reckv {

class HistoryCap {
 public:
  explicit HistoryCap(const Options& options);
  // A model that truncates sees the latest events that fit, unless the options keep fewer.
  HistoryCap(const Options& options, const ModelConfig& config);
  // This form also applies the model's unknown_items and sort_by_time. It borrows `weights`.
  HistoryCap(const Options& options, const Weights& weights);

  // Gives the fewest whole strides that bring a history of so many events within the cap.
  size_t DroppedEvents(size_t events) const {
    return events_ == 0 || events <= events_ ? 0 : RoundUp(events - events_, stride_);
  }

  // What to tell the user once a cached history is over the cap. It is empty unless the model's own
  // rule drops an event for each new one, and a stride would bring the hits back.
  const std::string& warning() const { return warning_; }

  struct Capped {
    std::unique_ptr<Request> kept;  // It holds only events, and is null if they are as given.
    size_t unknown_events = 0;
  };
  // Drops the events whose items are unknown, sorts the rest, and drops the oldest beyond the cap.
  // The request has an action and a timestamp for each item, if it has any that the model reads.
  Capped Apply(const Request& request) const;

 private:
  size_t events_;
  size_t stride_;
  const IdTable* known_items_ = nullptr;  // It is null unless the model drops unknown items.
  bool sort_by_time_ = false;
  std::string warning_;
};

}  // namespace reckv
