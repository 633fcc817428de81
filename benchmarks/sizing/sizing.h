// Sizing: a workload through a DryCache at each point of a sweep, and what to buy for it.
#pragma once

#include "benchmarks/common/summary.h"
#include "benchmarks/settings/settings.h"
#include "benchmarks/workload/traffic.h"

namespace reckv::bench {

// A cache, or one more tier, is advised only if it saves this share of the machines, and a whole
// one. If it saves none, it must halve the work of a request.
inline constexpr double kLeastSaving = 0.1;
// The most of each tier that advice puts in one machine, by Source. A remote store is memory too.
inline constexpr std::array<double, kCacheTiers.size()> kMachineGiB = {32, 128, 8192, 128};
// The endurance of a drive for mixed use.
inline constexpr double kDriveWritesPerDay = 3;

inline constexpr const char* kAdvisedSeries = "advised";

struct Cadence {
  double hours;
  const char* name;
};
inline constexpr auto kCadences =
    std::to_array<Cadence>({{0, "never"}, {168, "weekly"}, {24, "daily"}, {1, "hourly"}});

// Sizes and writes are for all of --scale-users, or for one of --replicas. Counts are of the
// workload itself, and leave out the warm-up.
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
  uint64_t computed_ahead = 0;  // So many of the computed tokens were the work of prefetches.
  double compute_saved = 0;     // The share of the histories' arithmetic.
  uint64_t ssd_bytes_written = 0;
  double ssd_gb_per_day = 0;

  // These times are projected from the costs.
  Summary latency;
  double stall_ms = 0;
  double work_ms = 0;  // The mean time of its device that a request takes, with its prefetch.
  double uncached_mean_ms = 0;
};

// The mean of the workload's requests that can hit, if all that they reuse is loaded from one tier.
struct ProjectedHit {
  double saved_ms() const { return uncached_ms - ms; }
  bool pays() const { return saved_ms() > uncached_ms / 100; }

  double ms = 0;
  double uncached_ms = 0;
};

// The tiers that were given, and one more whose size was searched for.
struct TierChoice {
  Source tier = Source::kCpu;
  SimulatedPoint point;
  ProjectedHit hit;
  bool reaches = false;      // Whether it reaches --target-hit-rate.
  double read_gb_per_s = 0;  // From the tier, on average.
  double machines = 0;
};

// What to buy, at one cadence of releases. A machine is one device, with its share of a host.
struct Advice {
  WorkloadFacts facts;
  Demand demand;
  TierChoice choice;
  double machines = 0;
  double uncached_machines = 0;
  bool pays = false;
  Options each;         // The tiers of one machine.
  double flash_gb = 0;  // The drive of one machine, which is larger than its tier if wear demands.
  double flash_gb_per_day = 0;
  std::vector<TierChoice> plans;  // The alternatives, from the top tier down.
};

// One history, all in one place and all loaded.
struct ProjectedLength {
  int tokens = 0;
  std::array<double, kCacheTiers.size()> hit_ms = {};  // By Source.
  double uncached_ms = 0;
};

struct Simulation {
  Costs costs;
  double scale = 1;     // --scale-users over the workload's users.
  double seconds = 0;   // That the traffic spans.
  double rate = 0;      // The requests a second that the machines are counted for.
  double log_rate = 0;  // That of --scale-users at a log's own pace, or 0 without times.
  Source swept = Source::kSsd;
  std::vector<SimulatedPoint> points;  // With a target, the last is what is advised.
  std::vector<ProjectedLength> lengths;
  std::array<ProjectedHit, kCacheTiers.size()> hits;  // By Source, under the last point's codec.
  // The first is for the workload's own releases. If none were stated, there is one for each of
  // kCadences, and those that the traffic is too short for have only their `facts`.
  std::vector<Advice> advice;
  bool sizes_chosen = false;  // Otherwise the advice is about the last point.
  bool sizes_given = false;   // With a target, some may be given and the others chosen.
};

// The traffic's options, with each tier that was left unset fitted to the demand and the machine.
Options FitTiers(const Settings& settings, const Traffic& traffic);

// Whether the command line gives the tier one size, and not a list or none.
bool IsFixed(const Settings& settings, Source tier);
// The lowest that has any size.
Source LowestTier(const SimulatedPoint& point);

// The points are every combination of the lists on the command line. Without any size, or beside a
// replay, the SSD grows up to the working set. The costs are measured with `weights`, once the
// input has proved good.
Result<Simulation> Simulate(const Settings& settings, const Traffic& traffic,
                            const Weights& weights);

}  // namespace reckv::bench
