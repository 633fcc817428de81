// Decides how many of a block's layers each read brings. Large reads cost the disk and the cores
// less, but hold their first layer back until their last has arrived. So a read takes every layer
// that can arrive before the pass needs the first of them, and the planner's times still hold.
#pragma once

#include <algorithm>

#include "absl/container/inlined_vector.h"
#include "runtime/plan/restore_planner.h"

namespace reckv {

// What is known of the pass that will use the layers.
struct PassPace {
  double queued_seconds = 0;  // The device does this much for others first.
  // The pass computes for a time between these two, evenly over its layers.
  double least_seconds = 0;
  double most_seconds = 0;
};

// The same for every block that a step loads from one tier.
class ReadSchedule {
 public:
  ReadSchedule(const LinkCost& link, int blocks, int layers, const PassPace& pass);

  // The layer before which the read that brings `layer` ends.
  int EndOf(int layer) const { return *std::ranges::upper_bound(ends_, layer); }

 private:
  absl::InlinedVector<int, 8> ends_;
};

// One for each lower tier, indexed by TierOf(route).
using ReadSchedules = absl::InlinedVector<ReadSchedule, 2>;

}  // namespace reckv
