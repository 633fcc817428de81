// How much of each tier, and of the machine's memory, a run needs.
#pragma once

#include <cstdint>
#include <span>

#include "benchmarks/scenarios/requests.h"
#include "benchmarks/settings/settings.h"
#include "reckv/hstu.h"

namespace reckv::bench {

// The model's layout on the device that `options` name, without its versions.
KvLayout LayoutFor(const ModelConfig& config, const Options& options);

uint64_t BlockBytes(const ModelConfig& config, const Options& options, Tier tier);

// A tier's size that holds so many blocks, and at least one. Rounded up, so that it can be typed.
double GiBFor(const ModelConfig& config, const Options& options, Tier tier, uint64_t blocks);

class Sizing {
 public:
  // Borrows all three.
  Sizing(const Settings& settings, const Model& model, std::span<const Point> points);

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
  const Model& model_;
  std::span<const Point> points_;
  int64_t longest_tokens_;
  BlockCounts needed_;  // Enough for the cached history, in the tiers that are measured.
  BlockCounts fitted_;  // Enough for the appended events too.
};

}  // namespace reckv::bench
