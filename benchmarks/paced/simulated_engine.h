// The engine's real queue in simulated time, over devices, links and pools that only keep accounts.
// The cache's real planner decides what is loaded. It can drive more GPUs than real threads could
// on a small machine, and tests replay it exactly.
#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "serving/queue/request_queue.h"

namespace reckv::bench {

// The costs of a request with a history of 64 blocks and 256 candidates.
struct MachineCosts {
  double fixed_seconds;
  double hit_seconds;      // With the fixed part.
  double history_seconds;  // That a miss adds.
  double load_seconds;     // Each device has a link of its own.
  int64_t batch_tokens;
  bool on_gpus;
  size_t devices = 1;
  int64_t pool_histories = 128;  // Of each device.
  bool may_recompute = true;
  double scan_seconds = 22e-3;  // The first user's; each further one adds a tenth.

  // The host's time for a request: to stage it, which one thread at a time can do, and before and
  // after its pass.
  double stage_seconds = 0;
  double prepare_seconds = 0;
  double commit_seconds = 0;

  double slowness = 1;  // Work takes so many times its estimate,
  double noise = 0.05;  // give or take this share.
  size_t max_requests = 4096;
  double max_wait_seconds = 0;
};

struct SimulatedRequest {
  enum class Kind : uint8_t { kHit, kLoad, kMiss };
  double latency() const { return ends - arrives; }

  Kind kind = Kind::kHit;
  double arrives = 0;
  double deadline = INFINITY;  // This and `cancels` count from its arrival.
  double cancels = INFINITY;
  int64_t candidates = 256;
  bool scans = false;
  bool load_fails = false;  // So its pass computes the history after all.
  size_t home = 0;          // The device that holds a hit's blocks.

  // The simulation fills in the rest.
  size_t device = 0;
  double starts = INFINITY;
  double ends = INFINITY;
  std::optional<serving::RequestQueue::Reason> dropped = {};
};

struct SimulatedRun {
  std::vector<SimulatedRequest> requests;
  double seconds = 0;       // Until the last request had ended.
  double busy_seconds = 0;  // This and `link_seconds` are sums over the devices.
  double link_seconds = 0;
  std::vector<std::string> faults;  // The queue's rules that were broken.
};

// Gives `count` copies of `pattern`, `rate` a second, each at home on any of the `devices`.
std::vector<SimulatedRequest> PoissonRequests(int count, double rate, size_t devices = 1,
                                              SimulatedRequest pattern = {});

// Runs until every request has ended.
SimulatedRun SimulateEngine(const MachineCosts& costs, std::vector<SimulatedRequest> requests);

}  // namespace reckv::bench
