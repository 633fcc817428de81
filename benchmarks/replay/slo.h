// --slo-ms: the highest rate of Poisson arrivals whose p99 is within a limit.
#pragma once

#include "benchmarks/common/model_folder.h"
#include "benchmarks/common/summary.h"
#include "benchmarks/replay/deployment.h"
#include "benchmarks/replay/send_load.h"
#include "benchmarks/settings/settings.h"
#include "benchmarks/workload/workload.h"

namespace reckv::bench {

// The workload's requests at one rate of Poisson arrivals, each timed from when it was due.
struct LoadTrial {
  double rate = 0;
  Summary latency;
  uint64_t requests = 0;  // That were timed. A trial stops once its p99 must be over the limit.
  double hit_rate = 0;
  bool within_slo = false;
  std::optional<Prefetches> prefetches;  // If the requests were announced.
  double computed_ahead = 0;             // By those, as a share of the history tokens.
};

struct LoadCurve {
  // One step measures the capacity, and each later one halves the interval that holds the answer.
  // That leaves 1/32 of the capacity.
  static constexpr int kSteps = 6;

  // Gives the rate to try in that step, which is 0 for the capacity.
  double RateOf(int step) const { return step == 0 ? 0 : rate + capacity / (1 << step); }
  void Add(int step, const LoadTrial& trial);

  double capacity = 0;            // Requests a second, with the queue never empty, so no prefetch.
  double rate = 0;                // The highest that met the limit, or 0.
  std::vector<LoadTrial> trials;  // By rate.
};

struct SloSearch {
  LoadCurve cached;
  LoadCurve uncached;
  uint64_t checked_requests = 0;
  double max_abs_error = 0;
  CacheStats stats;  // Of the last cached trial.
};

inline constexpr size_t kUsualChecksInATrial = 8;
inline constexpr size_t kRequestsForAP99 = 300;

// Gives the load of a trial, less its `make` and `inspect`.
OfferedLoad TrialLoad(const Settings& settings, size_t requests, double rate);
// Gives what came of it, less the figures about tokens.
LoadTrial JudgeTrial(const OfferedLoad& load, const LoadResult& result);
// Warns if trials of so many requests say little about `rate`. Each takes one of so many `parts` of
// the workload.
void WarnOfShortTrials(const WorkloadSettings& settings, size_t requests, double rate,
                       int parts = 1);

// With the cache and without. Every trial starts from an empty cache, and serves the warm-up first.
// Names any temporary SSD folder in `options`.
Result<SloSearch> FindRatesWithinSlo(const Settings& settings, const Workload& workload,
                                     const BenchModel& model, Options& options);

}  // namespace reckv::bench
