// What a run's figures come to, in sentences. They end its table and open its page.
#pragma once

#include <string>
#include <vector>

#include "benchmarks/report/report.h"

namespace reckv::bench {

struct Conclusion {
  std::string headline;
  std::vector<std::string> findings;  // A paragraph each.
  std::string next;                   // What to run now, if anything.
};

Conclusion Conclude(const Report& report);
// For a report with a workload.
Conclusion Conclude(const Report& report, const WorkloadReport& workload);
// For a workload that went to a server.
Conclusion ConcludeOfServer(const WorkloadSettings& settings, const WorkloadReport& workload);
// For a simulation that has advice.
Conclusion ConcludeOfSimulation(const WorkloadSettings& settings, const Simulation& simulation);

// A sentence or two on the most that any cache could reuse.
std::string Ceiling(const WorkloadFacts& facts, const Demand& demand);

// "123 requests a second", or words for none.
std::string RateWithinSlo(const LoadCurve& curve);

// "1.4 times as fast as", "about as fast as" or "2 times as slow as".
std::string Compared(double speed_up);

}  // namespace reckv::bench
