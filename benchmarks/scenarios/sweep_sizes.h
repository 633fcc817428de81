// How much of each tier, and of the machine's memory, a run needs.
#pragma once

#include <cstdint>
#include <span>

#include "benchmarks/scenarios/requests.h"
#include "benchmarks/settings/settings.h"

namespace reckv::bench {

class SweepSizes {
 public:
  // Borrows all three.
  SweepSizes(const Settings& settings, const BenchModel& model, std::span<const SweepPoint> points);

  // The chosen options, with each tier that was left unset just large enough for the run.
  Options Fit() const;

  // Refuses a run that cannot fit in memory with `caches` caches of these options open at once.
  Status CheckMemory(const Options& options, int caches) const;

  // Refuses tiers in which a scenario could not do what its name says.
  Status CheckTiers(const Options& options, const BlockCounts& capacity) const;

 private:
  double SizeFor(Tier tier, uint64_t blocks) const;
  Status CheckPressure(const BlockCounts& capacity) const;

  const Settings& settings_;
  const BenchModel& model_;
  std::span<const SweepPoint> points_;
  int64_t longest_tokens_;
  BlockCounts needed_;  // Enough for the cached history, in the tiers that are measured.
  BlockCounts fitted_;  // Enough for the appended events too.
};

}  // namespace reckv::bench
