// Sizing: a workload through a DryCache at each point of a sweep.
#pragma once

#include "benchmarks/common/summary.h"
#include "benchmarks/settings/settings.h"
#include "benchmarks/workload/traffic.h"

namespace reckv::bench {

// Sizes and rates are for all of --scale-users. Counts are of the workload itself, and leave
// out the warm-up.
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

  // These times are projected from the costs.
  Summary latency;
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
struct TierChoice {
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
  const TierChoice& best() const { return plans[recommended]; }

  double target_hit_rate = 0;
  std::vector<TierChoice> plans;  // From the top tier down.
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

// The traffic's options, with each tier that was left unset fitted to the demand and the machine.
Options FitTiers(const Settings& settings, const Traffic& traffic);

// Whether the command line gives the tier one size, and not a list or none.
bool IsFixed(const Settings& settings, Source tier);
// The lowest that has any size.
Source LowestTier(const SimulatedPoint& point);

// The points are every combination of the lists on the command line. Without any size, or beside a
// replay, the SSD grows up to the working set. With a target and no list, they lie around what is
// recommended. The costs are measured with `weights`, once the input has proved good.
Result<Simulation> Simulate(const Settings& settings, const Traffic& traffic,
                            const Weights& weights);

}  // namespace reckv::bench
