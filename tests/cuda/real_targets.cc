#include "tests/cuda/targets.h"

namespace reckv {

std::vector<Target> Targets() { return {{"cpu", "cpu"}, {"cuda", "cuda"}}; }
void StartTarget(const Target& /*target*/) {}
void FinishTarget() {}

}  // namespace reckv
