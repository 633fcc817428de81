// The results of a run, and the forms in which they are written.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "benchmarks/replay/replay.h"
#include "benchmarks/replay/slo.h"
#include "benchmarks/scenarios/sweep.h"
#include "benchmarks/server/server_run.h"
#include "benchmarks/settings/settings.h"
#include "benchmarks/sizing/sizing.h"

namespace reckv::bench {

// A dry run has only the first two. A replay has a simulation too if a page is to show one.
struct WorkloadReport {
  // Only a server may have left a replay or a search without any.
  bool has_timed_answers() const {
    return slo ? !slo->cached.trials.empty() : replay && !replay->timings.empty();
  }

  std::string source;
  WorkloadFacts facts;
  uint64_t warmup_requests = 0;
  std::optional<Demand> demand;
  std::optional<Replay> replay;
  std::optional<Simulation> simulation;
  std::optional<SloSearch> slo;     // In place of a replay.
  std::optional<ServerRun> server;  // If the replay or the search went to one.
};

struct Report {
  const ServerRun* server() const {
    return workload && workload->server ? &*workload->server : nullptr;
  }
  const Simulation* advising_simulation() const {
    const bool advises = workload && workload->simulation && !workload->simulation->advice.empty();
    return advises ? &*workload->simulation : nullptr;
  }
  void NoteMachine(const Model& measured, const CacheStats& stats) {
    device = measured.device();
    cpu_math = measured.cpu_math();
    io_engine = stats.io_engine;
    direct_io = stats.direct_io;
  }

  Settings settings;
  std::string model;  // A line that describes it.
  std::string device = "none";
  std::string cpu_math = "none";
  Options options;  // As opened: the tiers fitted, and any temporary folder named.
  std::string io_engine = "none";
  bool direct_io = false;
  // A run has either rows or a workload.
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
