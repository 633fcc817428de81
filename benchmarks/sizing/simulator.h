// Runs a workload through a DryCache.
//
// Many users in large tiers hit about as often as a sample of them in tiers that are smaller in
// proportion. So --scale-users divides each capacity, and multiplies what is written.
//
// A proxy spreads users evenly by a hash, so --replicas gives each its own cache and users.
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
  const Costs& costs() const { return costs_; }
  size_t replicas() const { return replicas_.size(); }
  // The time that the traffic spans after the warm-up, by its own times if it has any.
  double seconds() const;
  // These two are requests a second of all of --scale-users. The first is 0 without times.
  double log_rate() const;
  double rate() const { return rate_ > 0 ? rate_ * scale_ : log_rate(); }
  // How many devices the rate keeps busy, if each request takes so long.
  double Busy(double ms) const { return rate() * ms / 1000; }
  // What one must buy to have so many, which is never fewer than --replicas.
  double Whole(double machines) const;
  double ReadGiBPerSecond(Source tier, const SimulatedPoint& point) const;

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
  struct Replica {
    std::vector<uint32_t> requests;
    uint64_t blocks = 0;  // Its requests bring at most so many distinct ones.
  };

  size_t counted_requests() const { return traffic_.workload().visits.size() - traffic_.warmup(); }
  // Converts a sum over the counted requests to one replica's share of a second.
  double PerSecond(double total) const { return total / counted_requests() * rate() / replicas(); }
  // Moves what a prefetch could do on an idle device out of `outcome`, and adds it to `point`.
  void WorkAhead(const KeyedHistory& history, const ComputeCost& cost, DryCache::Outcome& outcome,
                 SimulatedPoint& point) const;
  uint64_t SlotsNeeded(const Options& options) const;
  DryCache::Config ConfigOf(const SimulatedPoint& point) const;
  ComputeCost CostOf(int32_t history_tokens, uint32_t candidates, OffloadCodec codec) const;
  double SecondsAt(size_t request) const;

  const Traffic& traffic_;
  const Costs costs_;
  const ComputeMeter meter_;
  const double scale_;
  const double rate_;  // Of the workload's own users. 0: it has times.
  const double lead_seconds_;
  std::vector<Replica> replicas_;
};

// Calls `job` with each index below `count`, on up to `threads` threads.
void RunJobs(size_t count, size_t threads, const std::function<void(size_t)>& job);

// Rounds up to three digits, so that a size can be typed.
double Typable(double gib);

}  // namespace reckv::bench
