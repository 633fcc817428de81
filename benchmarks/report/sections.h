// The charts of a report's page, each under its heading.
#pragma once

#include <string>

#include "benchmarks/report/report.h"

namespace reckv::bench {

// Gives them as HTML, starting with the one that bears out the conclusion. A dry run has none.
std::string ChartSections(const Report& report);

}  // namespace reckv::bench
