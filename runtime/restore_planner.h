// Splits a batch's cached blocks between loading and recomputing, so that both end together.
// Pure functions of their arguments.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "reckv/kv_cache.h"

namespace reckv {

// One hop of the way up: the SSD or the remote tier to the host, or the host to the device.
struct LinkCost {
  double delay_seconds = 0;  // Before the first byte: latency, and what is queued already.
  double seconds_per_block = 0;
  int layers_per_transfer = 1;  // Small layers travel, and so arrive, together.
};

struct RestoreCosts {
  LinkCost bus;
  LinkCost ssd;
  LinkCost remote;
  int layers = 1;
  double fixed_compute_seconds = 0;  // What the batch computes whatever is loaded.
};

// A cached block that could be recomputed instead.
struct RestoreItem {
  size_t id = 0;  // The caller's.
  double compute_seconds = 0;
  int bus_blocks = 0;     // 1 unless it is on the device already.
  int ssd_blocks = 0;     // 1 if it must be read from the SSD first.
  int remote_blocks = 0;  // The same for the remote tier.
};

struct RestoreSplit {
  size_t recompute = 0;      // So many of the first items.
  double seconds = 0;        // For the whole batch.
  double stall_seconds = 0;  // The part of that spent waiting for layers.
};

double ComputeSeconds(const ComputeCost& cost, TokenRange range);

// Puts first the items that spare the most loading for the least computing: the front of a
// history, where attention is cheap, and the slowest tier.
void SortByWorthRecomputing(const RestoreCosts& costs, std::span<RestoreItem> items);

// The quickest choice among recomputing none, the first, the first two ... or all of `items`.
RestoreSplit PlanRestore(const RestoreCosts& costs, std::span<const RestoreItem> items);

}  // namespace reckv
