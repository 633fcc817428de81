// Sizing: a workload through a DryCache at each point of a sweep.
#pragma once

#include "benchmarks/settings.h"
#include "benchmarks/workload/results.h"
#include "benchmarks/workload/traffic.h"

namespace reckv::bench {

// The traffic's options, with each tier that was left unset fitted to the demand and the machine.
Options FitTiers(const Settings& settings, const Traffic& traffic);

// With `scale_tiers`, all three tiers grow together up to the working set. Otherwise the points are
// every combination of the lists on the command line.
Result<Simulation> Simulate(const Settings& settings, const Traffic& traffic, const Costs& costs,
                            bool scale_tiers);

}  // namespace reckv::bench
