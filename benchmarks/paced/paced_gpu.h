// GPUs that move no bytes and compute nothing, but finish their work at modelled times. The real
// engine, cache and threads run over them, so they show what the host does at a GPU's pace.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "hstu/weights/weights.h"
#include "reckv/hstu.h"
#include "reckv/kv_cache.h"

namespace reckv::bench {

// The defaults are estimates for the default model on an H100. None is a measurement.
struct PacedCosts {
  double pass_seconds = 0.33e-3;             // Every pass takes this, and then:
  double candidate_seconds = 0.11e-3 / 256;  // for each candidate,
  double history_seconds = 0.50e-3 / 2048;   // and for each history token that it computes.
  double bus_bytes_per_second = 50e9;        // In each direction.
  double descriptor_seconds = 0.5e-6;        // The caller spends this on each copy that it queues.
  size_t max_pitch_bytes = INT32_MAX;  // Lower it to copy as if the pool were that much larger.

  // With a GPU so many times slower, a few cores can drive eight.
  PacedCosts Slowed(double times) const {
    return {pass_seconds * times,         candidate_seconds * times, history_seconds * times,
            bus_bytes_per_second / times, descriptor_seconds,        max_pitch_bytes};
  }
};

struct PacedCounts {
  double busy_seconds = 0;
  uint64_t upload_descriptors = 0;
  uint64_t download_descriptors = 0;
  uint64_t fence_polls = 0;
};

class PacedGpu;

// It must outlive its models and caches. Their answers are zeros.
class PacedMachine {
 public:
  PacedMachine(int gpus, const PacedCosts& costs);
  ~PacedMachine();

  Result<Model> OpenModel(Weights weights, const Options& options) const;
  Result<KvCache> OpenCache(const Options& options, const KvLayout& layout) const;

  // Sums over the GPUs all the work that they have been given.
  PacedCounts Counts() const;

 private:
  std::vector<std::unique_ptr<PacedGpu>> gpus_;
};

}  // namespace reckv::bench
