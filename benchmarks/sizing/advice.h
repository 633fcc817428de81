// What to buy: for each tier whose size was left open, the least that reaches a hit rate.
#pragma once

#include "benchmarks/settings/settings.h"
#include "benchmarks/sizing/simulator.h"

namespace reckv::bench {

// `given` has the sizes from the command line, which every plan keeps.
Result<Advice> Advise(const Settings& settings, const Simulator& simulator,
                      const SimulatedPoint& given);

}  // namespace reckv::bench
