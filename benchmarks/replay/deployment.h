#pragma once

#include <optional>

#include "benchmarks/common/model_folder.h"
#include "benchmarks/workload/workload.h"
#include "reckv/engine.h"

namespace reckv::bench {

// What became of the announcements of a run, each of which is in one of the first four.
struct Prefetches {
  uint64_t used = 0;
  uint64_t late = 0;
  uint64_t wasted = 0;
  uint64_t dropped = 0;
  uint64_t computed_tokens = 0;  // Requests find these in the cache, but they are no reuse.
};

// A model and its cache as they go through a workload's releases, of which one serves at a time.
//
// A release gives the same weights another name, and shares the tiers under that name, as a server
// does for a new version. So nothing is loaded, and the old blocks stay until they are evicted.
class Deployment {
 public:
  // Borrows all four. Nothing else may run the model with a cache meanwhile.
  Deployment(const Workload& workload, const BenchModel& model, const KvCache& cache,
             const Options& options)
      : workload_(workload), model_(model), tiers_(cache), options_(options) {}

  // Changes to the release that serves request `index`, and gives the index at which it ends. That
  // waits for the engine's requests; no others may be under way.
  Result<size_t> Enter(size_t index);

  // These two last until the next release.
  KvCache& cache() { return cache_.value(); }
  // The first call in a release starts its engine.
  Result<Engine*> StartEngine();
  // Waits for the engine's requests, and gives the prefetches of all releases so far.
  Prefetches StopEngine();

 private:
  const Workload& workload_;
  const BenchModel& model_;
  const KvCache& tiers_;
  const Options& options_;
  size_t end_ = 0;
  std::optional<KvCache> cache_;
  std::optional<Engine> engine_;
  Prefetches prefetches_;
};

}  // namespace reckv::bench
