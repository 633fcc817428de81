// Times every scenario at every history length and batch size.
#pragma once

#include "benchmarks/common/summary.h"
#include "benchmarks/scenarios/requests.h"
#include "benchmarks/settings/settings.h"

namespace reckv::bench {

struct Row {
  Scenario scenario;
  SweepPoint point;
  std::string restore;
  std::vector<double> samples_ms;
  // Summed over the samples.
  TokenCounts tokens;
  uint64_t bytes_loaded = 0;
  uint64_t stall_us = 0;
  double max_abs_error = 0;
  // The median of the no_cache samples that took turns with this row's.
  double uncached_ms = 0;

  bool is_hit() const { return scenario.tier && point.cached_tokens > 0; }
  double median_ms() const { return Median(samples_ms); }
  double speed_up() const { return uncached_ms / median_ms(); }
  double PerSample(uint64_t total) const { return static_cast<double>(total) / samples_ms.size(); }
  double stall_ms() const { return PerSample(stall_us) / 1000; }
  std::string label() const {
    return std::string(scenario.name) + (scenario.tier && restore == "auto" ? " (auto)" : "");
  }
  // Says that nothing was cached and why, or is empty.
  std::string note() const {
    return scenario.tier && !is_hit() ? "nothing was cached: " + point.why_uncached : "";
  }
};

struct SweepResult {
  std::vector<Row> rows;  // Each point has a no_cache row, asked for or not.
  Options options;        // As opened: the tiers fitted, and any temporary folder named.
  CacheStats opened = {.io_engine = "none"};  // The first cache's, before it served a request.
};

// Sizes are checked before any long work, and before the log starts; whatever fails after that is
// kUnavailable.
Result<SweepResult> RunSweep(const Settings& settings, const BenchModel& model);

}  // namespace reckv::bench
