// The results of a run, and the forms in which they are written.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "benchmarks/report/summary.h"
#include "benchmarks/scenarios/requests.h"
#include "benchmarks/scenarios/scenario.h"
#include "benchmarks/settings/settings.h"
#include "benchmarks/workload/results.h"

namespace reckv::bench {

struct Row {
  Scenario scenario;
  Point point;
  std::string restore;
  std::vector<double> samples_ms;
  // Summed over the samples.
  TokenCounts tokens;
  uint64_t bytes_loaded = 0;
  uint64_t stall_us = 0;
  double max_abs_error = 0;
  // The median of the no_cache samples that took turns with this row's.
  double uncached_ms = 0;

  double speed_up() const { return uncached_ms / Summarize(samples_ms).p50_ms; }
  double PerSample(uint64_t total) const { return static_cast<double>(total) / samples_ms.size(); }
  double stall_ms() const { return PerSample(stall_us) / 1000; }
  std::string label() const {
    return std::string(scenario.name) + (scenario.tier && restore == "auto" ? " (auto)" : "");
  }
  // Says that nothing was cached and why, or is empty.
  std::string note() const {
    return scenario.tier && point.cached_tokens == 0 ? "nothing was cached: " + point.why_uncached
                                                     : "";
  }
};

struct Report {
  Settings settings;
  std::string model;  // A line that describes it.
  std::string device;
  std::string cpu_math = "none";
  Options options;  // As opened: the tiers fitted, and any temporary folder named.
  std::string io_engine = "none";
  bool direct_io = false;
  // A run has either rows or a workload. Each point has a no_cache row, asked for or not.
  std::vector<Row> rows;
  std::optional<WorkloadReport> workload;
  // Beside rows, for the page: simulated traffic of users like theirs.
  std::optional<WorkloadReport> example;
};

std::string FormatTable(const Report& report);
std::string FormatCsv(const Report& report);
std::string FormatJson(const Report& report);
std::string FormatHtml(const Report& report);

}  // namespace reckv::bench
