// A workload through the real model and a real cache, which starts empty.
#pragma once

#include "benchmarks/common/model_folder.h"
#include "benchmarks/common/summary.h"
#include "benchmarks/replay/deployment.h"
#include "benchmarks/settings/settings.h"
#include "benchmarks/workload/workload.h"

namespace reckv::bench {

// The tokens and times leave out the warm-up.
struct Replay {
  struct Timing {
    int32_t history_tokens = 0;
    double queued_ms = 0;
    double served_ms = 0;
    std::optional<double> uncached_ms;  // For the requests that were checked.
  };

  std::vector<Timing> timings;  // In order of arrival.
  Summary latency;              // Queued and served.
  double queued_ms = 0;         // The mean wait before a request was begun.
  double stall_ms = 0;          // The mean wait for loads.
  double seconds = 0;
  TokenCounts tokens;                    // Where the requests found them.
  std::optional<Prefetches> prefetches;  // If the requests were announced.
  CacheStats stats;                      // With the warm-up.

  int checked_requests = 0;
  std::optional<double> speed_up;  // Their time without a cache, over their time being served.
  std::optional<double> max_abs_error;

  double requests_per_s() const { return timings.size() / seconds; }
  uint64_t computed_ahead() const { return prefetches ? prefetches->computed_tokens : 0; }
};

// Gives how many of so many timed requests are compared with no_cache.
size_t RequestsToCheck(const WorkloadSettings& settings, size_t requests);

// An SSD tier is temporary, and `options` comes back with its folder. Fails if a checked request's
// logits are not those of no_cache.
Result<Replay> RunReplay(const WorkloadSettings& settings, const Workload& workload,
                         const BenchModel& model, Options& options);

}  // namespace reckv::bench
