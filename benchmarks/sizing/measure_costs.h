#pragma once

#include "benchmarks/settings/settings.h"
#include "hstu/weights/weights.h"

namespace reckv::bench {

// Measures this machine, unless the costs are stated or would change nothing. A measurement that
// nobody asked for does not fail the run.
Result<Costs> FindCosts(const Settings& settings, const Weights& weights);

}  // namespace reckv::bench
