// A workload as the cache sees it: blocks and their keys.
#pragma once

#include <functional>

#include "benchmarks/workload/results.h"
#include "runtime/claim.h"

namespace reckv::bench {

// Borrows what it refers to.
struct Traffic {
  // Hashes each request in turn as KvCache::Begin would. The claim has one line.
  void ForEach(const std::function<void(size_t index, const Request&, const Claim&)>& visit) const;

  // Takes 10 to 30 bytes for each distinct block, and refuses traffic for which memory lacks that.
  Result<Demand> Measure() const;

  const Workload& workload;
  const ModelConfig& config;
  const Options& options;
  size_t warmup = 0;  // Requests; fewer than the workload has.
};

}  // namespace reckv::bench
