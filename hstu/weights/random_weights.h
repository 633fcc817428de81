// The model that benchmarks use when they are given none.
#pragma once

#include <cstdint>
#include <vector>

#include "hstu/weights/weights.h"
#include "reckv/status.h"

namespace reckv {

// The shape of NVIDIA's HSTU inference benchmark. Set max_seq_len to fit the run.
ModelConfig DefaultModelConfig();

// The tables of RandomWeights. Ids are row numbers: there are 10,000 items, 128 actions, and 100
// rows in each context table.
std::vector<IdTable> RandomIdTables(const ModelConfig& config);

// Weights of config.dtype that depend only on `seed` and the shape.
Result<Weights> RandomWeights(const ModelConfig& config, uint64_t seed);

}  // namespace reckv
