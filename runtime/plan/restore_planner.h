// Splits a batch's cached blocks between loading and recomputing, so that both end together.
// Pure functions of their arguments.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/container/inlined_vector.h"

namespace reckv {

// How a block gets into the pool. From kFirstTier on, through the host from a lower tier.
enum class Route : uint8_t { kCompute, kResident, kBus, kFirstTier };

constexpr Route RouteFromTier(size_t tier) {
  return static_cast<Route>(static_cast<size_t>(Route::kFirstTier) + tier);
}
constexpr size_t TierOf(Route route) {
  return static_cast<size_t>(route) - static_cast<size_t>(Route::kFirstTier);
}
constexpr bool IsLoad(Route route) { return route >= Route::kBus; }

// One hop of the way up: a lower tier to the host, or the host to the device.
struct LinkCost {
  double delay_seconds = 0;  // Before the first byte: latency, and what is queued already.
  double seconds_per_block = 0;
  int layers_per_transfer = 1;  // Small layers travel, and so arrive, together.
  // A ReadSchedule joins up to so many, where that delays nothing.
  int max_layers_per_transfer = 1;
};

struct RestoreCosts {
  LinkCost bus;
  absl::InlinedVector<LinkCost, 4> tiers;  // Each lower tier's cost, indexed by TierOf(route).
  int layers = 1;
  double fixed_compute_seconds = 0;  // What the batch computes whatever is loaded.
  double queued_seconds = 0;  // The device does this much for others first, while the loads run.
};

// A cached block that could be recomputed instead.
struct RestoreItem {
  size_t id = 0;  // The caller's own name for the item.
  double compute_seconds = 0;
  Route route = Route::kBus;
};

struct RestoreSplit {
  size_t recompute = 0;      // How many of the first items to recompute.
  double seconds = 0;        // The whole batch's time, from its turn on the device.
  double stall_seconds = 0;  // The part of `seconds` that is spent waiting for layers.
  double load_seconds = 0;   // The time from now until the last layer has arrived.
};

// Puts first the items that spare the most loading for the least computing: the front of a
// history, where attention is cheap, and the slowest tier.
void SortByWorthRecomputing(const RestoreCosts& costs, std::span<RestoreItem> items);

// The quickest choice among recomputing none, the first, the first two ... or all of `items`.
RestoreSplit PlanRestore(const RestoreCosts& costs, std::span<const RestoreItem> items);

}  // namespace reckv
