// The charts of a report's page, each under its heading.
#pragma once

#include <string>

#include "benchmarks/report/report.h"

namespace reckv::bench {

// Gives them as HTML, starting with the one that bears out the conclusion. A dry run has none.
std::string ChartSections(const Report& report);

// The one chart and the table that follow the headline of a simulation that has advice.
std::string AnswerSection(const Simulation& simulation);

}  // namespace reckv::bench
