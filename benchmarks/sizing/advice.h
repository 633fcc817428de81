// What to buy for one cadence of releases: how many machines, and which tiers in them.
#pragma once

#include "benchmarks/settings/settings.h"
#include "benchmarks/sizing/simulator.h"

namespace reckv::bench {

// Sizes the tiers that the command line leaves open. The others keep their sizes in `given`.
Result<Advice> Advise(const Settings& settings, const Simulator& simulator,
                      const SimulatedPoint& given);

// Counts the machines for a point that has been simulated, and chooses nothing.
Advice AdviceFor(const Simulator& simulator, const SimulatedPoint& point);

}  // namespace reckv::bench
