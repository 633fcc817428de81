#include "runtime/plan/read_schedule.h"

namespace reckv {

ReadSchedule::ReadSchedule(const LinkCost& link, int blocks, int layers, const PassPace& pass) {
  // Fewer reads end sooner, so they may seem to end later by this share of the load.
  constexpr double kSlack = 0.02;
  const double load_seconds = std::max(blocks * link.seconds_per_block, 1e-12);
  // The pass that leaves the least room is the one that keeps step with the link.
  const double pass_seconds =
      std::min(std::max(load_seconds, pass.least_seconds), pass.most_seconds);
  const double share = static_cast<double>(std::min(link.layers_per_transfer, layers)) / layers;
  // The latest start that does not delay the pass's end, from the arrival of the first byte.
  const double start = std::max({pass.queued_seconds - link.delay_seconds, load_seconds * share,
                                 load_seconds * (1 + kSlack) - pass_seconds * (1 - share)});
  for (int first = 0; first < layers; first = ends_.back()) {
    const double arrived = (start * layers + pass_seconds * first) / load_seconds;
    const double room = std::min<double>(link.max_layers_per_transfer, arrived - first);
    const auto count = static_cast<int>(std::max<double>(link.layers_per_transfer, room));
    ends_.push_back(std::min(first + count, layers));
  }
}

}  // namespace reckv
