// Sizing: a workload through a DryCache at each point of a sweep.
#pragma once

#include <functional>

#include "benchmarks/settings/settings.h"
#include "benchmarks/workload/results.h"
#include "benchmarks/workload/traffic.h"

namespace reckv::bench {

// The traffic's options, with each tier that was left unset fitted to the demand and the machine.
Options FitTiers(const Settings& settings, const Traffic& traffic);

// Whether the command line gives the tier one size, and not a list or none.
bool IsFixed(const Settings& settings, Source tier);
// The lowest that has any size.
Source LowestTier(const SimulatedPoint& point);

// The points are every combination of the lists on the command line. Without any size, or
// `beside_replay`, the SSD grows up to the working set. With a target and no list, they lie around
// what is recommended. `find_costs` is called once the input has proved good.
Result<Simulation> Simulate(const Settings& settings, const Traffic& traffic, bool beside_replay,
                            const std::function<Result<Costs>()>& find_costs);

}  // namespace reckv::bench
