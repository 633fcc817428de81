// Tells spare work when a device is idle. Every model and version has an engine of its own, and all
// of them share the hardware, so there is one of these for each device of the process.
#pragma once

#include <atomic>
#include <functional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/mutex.h"
#include "base/time.h"

namespace reckv::serving {

// Any thread may use it.
class DeviceUse {
 public:
  // The CPU's ordinal is -1.
  static DeviceUse& Of(int cuda_ordinal);

  // An engine says when its requests start and stop wanting the device. It allocates nothing.
  void SetWanted(bool wanted);
  bool wanted() const { return wanted_ > 0; }

  // Waits until no request wants the device, and earlier spare work has had its turn. Gives false
  // at `until`, or once `gives_up`, which is asked again after each Wake.
  bool TakeTurn(Time until, absl::FunctionRef<bool()> gives_up);
  void EndTurn();
  void Wake();

  // Engines may share a cache, so a request may need pages that another engine's spare work holds.
  // Each lends a function that lets go of its pages, for MakeRoom to call.
  void AddPageHolder(const std::function<void()>& make_room);
  void RemovePageHolder(const std::function<void()>& make_room);
  // Each piece of spare work says when it starts and stops holding pages.
  void SetHoldsPages(bool holds) { holding_pages_ += holds ? 1 : -1; }
  bool holds_pages() const { return holding_pages_ > 0; }
  // The pages come free within a layer's time.
  void MakeRoom();

  // Counts a request by what it would take without a cache.
  void AddDemand(double uncached_seconds, Time now);
  // Whether a device of half the speed, and without a cache, would have answered them all by now.
  bool HasCapacityToSpare(Time now) const { return slow_device_free_at_.load() <= now; }

 private:
  std::atomic<int> wanted_ = 0;
  std::atomic<int> holding_pages_ = 0;
  std::atomic<Time> slow_device_free_at_ = Time::min();

  Mutex holders_mutex_;  // It comes before the holders' own locks, and `mutex_` after them.
  std::vector<const std::function<void()>*> holders_ ABSL_GUARDED_BY(holders_mutex_);

  Mutex mutex_;
  CondVar changed_;
  std::vector<const void*> waiting_ ABSL_GUARDED_BY(mutex_);  // Oldest first.
  bool in_turn_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace reckv::serving
