// When a workload's calls come, and which weights they meet.
#pragma once

#include <cstdint>

#include "benchmarks/workload/workload.h"

namespace reckv::bench {

// Makes each request so many calls with the same history, and keeps the first `max_calls`. If the
// workload has times they are seconds apart, so that other users' calls come between them.
Status RepeatCalls(int calls_per_visit, uint64_t max_calls, Workload& workload);

// Brings new weights every so many `hours`, which are above 0. A log's own times place them,
// whatever the pace at which it is replayed. `rate` dates the requests of a workload that has none.
void PlaceReleases(double hours, double rate, Workload& workload);

}  // namespace reckv::bench
