#include "runtime/restore_planner.h"

#include <algorithm>

namespace reckv {
namespace {

// Estimates are not this exact, and a load leaves the cores to other requests.
constexpr double kMinGainShare = 0.02;
constexpr double kMinGainSeconds = 50e-6;

struct Work {
  double compute_seconds = 0;
  int bus_blocks = 0;
  int ssd_blocks = 0;
  int remote_blocks = 0;
};

// Either the compute waits only for the first layers, or the last layers' compute waits for it all.
double SecondsOver(const LinkCost& link, int blocks, int layers, double compute_seconds) {
  if (blocks == 0) return compute_seconds;
  const double share = static_cast<double>(std::min(link.layers_per_transfer, layers)) / layers;
  const double load_seconds = blocks * link.seconds_per_block;
  return link.delay_seconds +
         std::max(load_seconds * share + compute_seconds, load_seconds + compute_seconds * share);
}

// The hops overlap.
double TotalSeconds(const RestoreCosts& costs, const Work& work) {
  return std::max(
      {SecondsOver(costs.bus, work.bus_blocks, costs.layers, work.compute_seconds),
       SecondsOver(costs.ssd, work.ssd_blocks, costs.layers, work.compute_seconds),
       SecondsOver(costs.remote, work.remote_blocks, costs.layers, work.compute_seconds)});
}

}  // namespace

double ComputeSeconds(const ComputeCost& cost, TokenRange range) {
  const double mean_position = (static_cast<double>(range.begin) + range.end - 1) / 2;
  return (range.end - range.begin) *
         (cost.seconds_per_token + mean_position * cost.seconds_per_token_pair);
}

void SortByWorthRecomputing(const RestoreCosts& costs, std::span<RestoreItem> items) {
  std::ranges::stable_sort(items, std::less(), [&](const RestoreItem& item) {
    constexpr double kNoTime = 1e-12;
    return item.compute_seconds /
           std::max({item.bus_blocks * costs.bus.seconds_per_block,
                     item.ssd_blocks * costs.ssd.seconds_per_block,
                     item.remote_blocks * costs.remote.seconds_per_block, kNoTime});
  });
}

RestoreSplit PlanRestore(const RestoreCosts& costs, std::span<const RestoreItem> items) {
  Work work = {.compute_seconds = costs.fixed_compute_seconds};
  for (const RestoreItem& item : items) {
    work.bus_blocks += item.bus_blocks;
    work.ssd_blocks += item.ssd_blocks;
    work.remote_blocks += item.remote_blocks;
  }
  const auto split_at = [&](size_t recompute) {
    const double seconds = TotalSeconds(costs, work);
    return RestoreSplit{recompute, seconds, seconds - work.compute_seconds};
  };

  const RestoreSplit load_all = split_at(0);
  RestoreSplit best = load_all;
  for (size_t i = 0; i < items.size(); ++i) {
    work.compute_seconds += items[i].compute_seconds;
    work.bus_blocks -= items[i].bus_blocks;
    work.ssd_blocks -= items[i].ssd_blocks;
    work.remote_blocks -= items[i].remote_blocks;
    if (const RestoreSplit split = split_at(i + 1); split.seconds < best.seconds) best = split;
  }
  const double gain = load_all.seconds - best.seconds;
  return gain > std::max(kMinGainShare * load_all.seconds, kMinGainSeconds) ? best : load_all;
}

}  // namespace reckv
