// A workload through the real model and a real cache, which starts empty.
#pragma once

#include "benchmarks/settings/settings.h"
#include "benchmarks/workload/results.h"

namespace reckv::bench {

// An SSD tier is temporary, and `options` comes back with its folder. Fails if a checked request's
// logits are not those of no_cache.
Result<Replay> RunReplay(const WorkloadSettings& settings, const Workload& workload,
                         const Model& model, Options& options);

}  // namespace reckv::bench
