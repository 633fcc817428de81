#include "tests/cuda/sim/simulator.h"
#include "tests/cuda/targets.h"

namespace reckv {

// With --gtest_random_seed=N, other schedules of the same three kinds.
std::vector<Target> Targets() {
  return {{"lazy", "cuda", 0}, {"mixed", "cuda", 1}, {"eager", "cuda", 2}};
}

void StartTarget(const Target& target) {
  sim::Reset({.seed = target.seed + 3 * GTEST_FLAG_GET(random_seed),
              .has_batch_copies = target.name != "mixed"});
}

void FinishTarget() { EXPECT_EQ(sim::ReadCounters().live_resources, 0); }

}  // namespace reckv
