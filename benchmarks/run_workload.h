#pragma once

#include "benchmarks/report/report.h"
#include "benchmarks/settings/settings.h"

namespace reckv::bench {

// Reads --data or --trace, and replays it, simulates it or only describes it.
Result<Report> RunWorkload(const Settings& settings, Weights weights);
// The same for --url. Calls that fail are in the report, and are no error.
Result<Report> RunOnServer(Settings settings, Weights weights);

// Simulates returning users whose histories are like the scenarios', over a range of tier sizes.
Result<WorkloadReport> SimulateExample(const Settings& settings, const Weights& weights);

}  // namespace reckv::bench
