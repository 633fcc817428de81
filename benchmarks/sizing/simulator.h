// Runs a workload through a DryCache.
//
// Many users in large tiers hit about as often as a sample of them in tiers that are smaller in
// proportion. So --scale-users divides each capacity, and multiplies what is written.
#pragma once

#include <functional>
#include <vector>

#include "benchmarks/sizing/dry_cache.h"
#include "benchmarks/sizing/sizing.h"
#include "hstu/run/compute_meter.h"

namespace reckv::bench {

// Any number of threads may use it.
class Simulator {
 public:
  // Borrows `traffic`.
  Simulator(const Traffic& traffic, const WorkloadSettings& settings, Costs costs);

  const Traffic& traffic() const { return traffic_; }
  double scale() const { return scale_; }
  bool own_times() const { return rate_ == 0; }
  // That the traffic spans, after the warm-up.
  double seconds() const;

  // False if the model gains nothing from the codec, so that a cache would use another.
  bool Stores(const Options& options) const;
  uint64_t BlockBytesIn(Source tier, const Options& options) const;
  // The size at which a tier evicts nothing that could still hit.
  double AmpleGiB(Source tier, const Options& options) const;
  // The size of a gpu tier that just holds the longest history.
  double LeastGpuGiB() const;

  // How many of the points may run at once. Refuses one that cannot run.
  Result<size_t> CountThreads(const std::vector<SimulatedPoint>& points) const;
  // Replaces the point's results.
  void Run(SimulatedPoint& point) const;

  ProjectedHit ProjectHit(Source tier, Options options) const;
  // Doubles the history from one page to the longest, with the first request's candidates.
  std::vector<ProjectedLength> ProjectLengths(const Options& options) const;

 private:
  uint64_t SlotsNeeded(const Options& options) const;
  DryCache::Config ConfigOf(const SimulatedPoint& point) const;
  ComputeCost CostOf(int32_t history_tokens, uint32_t candidates, OffloadCodec codec) const;
  double SecondsAt(size_t request) const;

  const Traffic& traffic_;
  const Costs costs_;
  const ComputeMeter meter_;
  const double scale_;
  const double rate_;  // Of the workload's own users. 0: it has times.
};

// Calls `job` with each index below `count`, on up to `threads` threads.
void RunJobs(size_t count, size_t threads, const std::function<void(size_t)>& job);

// Rounds up to three digits, so that a size can be typed.
double Typable(double gib);

}  // namespace reckv::bench
