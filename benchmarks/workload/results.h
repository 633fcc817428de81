// What a workload's run finds.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "benchmarks/report/summary.h"
#include "benchmarks/scenarios/scenario.h"
#include "benchmarks/settings/workload_flags.h"
#include "benchmarks/workload/workload.h"

namespace reckv::bench {

// The workload against a cache that never evicts. Here and below, tokens and times leave out the
// warm-up.
struct Demand {
  uint64_t tokens = 0;           // Of all histories.
  uint64_t reusable_tokens = 0;  // Counting whole pages and the floor.
  uint64_t blocks = 0;           // Distinct ones: the working set.
  uint64_t longest_pages = 0;
  double working_set_gb = 0;  // As the lower tiers store it.
};

struct Replay {
  struct Timing {
    int32_t history_tokens = 0;
    double queued_ms = 0;
    double served_ms = 0;
    std::optional<double> uncached_ms;  // For the requests that were checked.
  };

  std::vector<Timing> timings;  // In order of arrival.
  Summary latency;              // Queued and served.
  double queued_ms = 0;         // A mean, as is the next.
  double stall_ms = 0;
  double seconds = 0;
  TokenCounts tokens;
  CacheStats stats;  // With the warm-up.

  int checked_requests = 0;
  std::optional<double> speed_up;  // Their time without a cache, over their time being served.
  std::optional<double> max_abs_error;

  double requests_per_s() const { return timings.size() / seconds; }
};

// The workload's requests at one rate of Poisson arrivals, each timed from when it was due.
struct LoadTrial {
  double rate = 0;
  Summary latency;
  uint64_t requests = 0;  // That were timed. A trial stops once its p99 must be over the limit.
  double hit_rate = 0;
  bool within_slo = false;
};

struct LoadCurve {
  double capacity = 0;            // Requests a second, with the queue never empty.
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

// Sizes and rates are for all of --scale-users. Counts are of the workload itself.
struct SimulatedPoint {
  double& size_gb(Source tier) {
    return tier == Source::kRemote ? remote_gb : options.*InfoOf(static_cast<Tier>(tier)).size_gb;
  }
  double size_gb(Source tier) const { return const_cast<SimulatedPoint&>(*this).size_gb(tier); }
  double ssd_drive_writes_per_day() const {
    return options.ssd_cache_gb > 0 ? ssd_gb_per_day / options.ssd_cache_gb : 0;
  }

  Options options;
  double remote_gb = 0;
  std::string series;  // Points of one series differ only in the size of the tier that is swept.

  TokenCounts tokens;
  double compute_saved = 0;  // The share of the histories' arithmetic.
  uint64_t ssd_bytes_written = 0;
  double ssd_gb_per_day = 0;
  Summary latency;  // Projected, as are the next two.
  double stall_ms = 0;
  double uncached_mean_ms = 0;
};

// The mean of the workload's requests that can hit, if all that they reuse is loaded from one tier.
struct ProjectedHit {
  double saved_ms() const { return uncached_ms - ms; }
  bool pays() const { return saved_ms() > uncached_ms / 100; }

  double ms = 0;
  double uncached_ms = 0;
};

// One way to the target hit rate: the least of one tier that gets there, or as near as it can.
struct Plan {
  struct Codec {
    OffloadCodec codec;
    double size_gb = 0;  // In proportion to its blocks; not simulated.
    ProjectedHit hit;
  };

  Source tier;
  SimulatedPoint point;
  ProjectedHit hit;
  bool reaches = false;
  bool gpu_holds_one_history = false;
  double read_gb_per_s = 0;   // From the tier, on average.
  std::vector<Codec> codecs;  // Those that were considered.
};

struct Advice {
  const Plan& best() const { return plans[recommended]; }

  double target_hit_rate = 0;
  std::vector<Plan> plans;  // From the top tier down.
  size_t recommended = 0;
};

// One history, all in one place and all loaded.
struct ProjectedLength {
  int tokens = 0;
  std::array<double, kCacheTiers.size()> hit_ms = {};  // By Source.
  double uncached_ms = 0;
};

struct Simulation {
  Costs costs;
  double scale = 1;        // --scale-users over the workload's users.
  double seconds = 0;      // That the traffic spans.
  bool own_times = false;  // Otherwise that follows from a rate.
  Source swept = Source::kSsd;
  std::vector<SimulatedPoint> points;  // With advice, the last is what it recommends.
  std::vector<ProjectedLength> lengths;
  std::array<ProjectedHit, kCacheTiers.size()> hits;  // By Source, under the last point's codec.
  std::optional<Advice> advice;
};

// A dry run has only the first two. A replay has a simulation too if a page is to show one.
struct WorkloadReport {
  std::string source;
  WorkloadFacts facts;
  uint64_t warmup_requests = 0;
  std::optional<Demand> demand;
  std::optional<Replay> replay;
  std::optional<Simulation> simulation;
  std::optional<SloSearch> slo;  // In place of a replay.

  // The replay's, or else the last simulated point's.
  TokenCounts tokens() const {
    if (replay) return replay->tokens;
    return simulation ? simulation->points.back().tokens : TokenCounts();
  }
};

// Tokens beyond a model's window count too, though no tier had to supply them.
inline uint64_t Reused(const TokenCounts& tokens, const Demand& demand) {
  return demand.tokens - tokens.computed;
}
inline double Share(double part, double whole) { return whole > 0 ? part / whole : 0; }
inline double HitRate(const TokenCounts& tokens, const Demand& demand) {
  return Share(Reused(tokens, demand), demand.tokens);
}

}  // namespace reckv::bench
