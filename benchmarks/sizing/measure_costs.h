#pragma once

#include "benchmarks/settings/settings.h"
#include "hstu/weights/weights.h"

namespace reckv::bench {

// Times the four scenarios on one short history, and gives the costs that would project them.
Result<Costs> MeasureCosts(const Settings& settings, const Weights& weights);

}  // namespace reckv::bench
