#pragma once

#include "benchmarks/report/report.h"
#include "benchmarks/settings/settings.h"
#include "reckv/hstu.h"

namespace reckv::bench {

// Measures every scenario at every point. Sizes are checked before any long work, and before the
// log starts; whatever fails after that is kUnavailable.
Result<Report> RunSweep(const Settings& settings, const Model& model);

}  // namespace reckv::bench
