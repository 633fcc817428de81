// --slo-ms: the highest rate of Poisson arrivals whose p99 is within a limit.
#pragma once

#include "benchmarks/settings/settings.h"
#include "benchmarks/workload/results.h"

namespace reckv::bench {

// With the cache and without. Every trial starts from an empty cache, and serves the warm-up first.
// Names any temporary SSD folder in `options`.
Result<SloSearch> FindRatesWithinSlo(const Settings& settings, const Workload& workload,
                                     const Model& model, Options& options);

}  // namespace reckv::bench
