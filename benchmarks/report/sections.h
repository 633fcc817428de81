// The charts of a report's page, each under its heading.
#pragma once

#include <string>
#include <vector>

#include "benchmarks/report/report.h"

namespace reckv::bench {

// As HTML. The first is the one that bears out the conclusion. A dry run has none.
std::vector<std::string> ChartSections(const Report& report);

}  // namespace reckv::bench
