// Short, seeded passes whose results show how exact a CPU backend's arithmetic is.
#pragma once

#include <vector>

#include "hstu/backend/backend.h"
#include "hstu/weights/weights.h"

namespace reckv {

inline constexpr int kMostProbeTokens = 48;  // Of a history.

// Gives the last layer's [tokens][K, V][attention_width] for a history of noise. That depends on
// the model's trunk alone.
Result<std::vector<float>> ProbeTrunk(const ModelConfig& config, Backend& backend);

// Gives [candidates][outputs] for requests of the model's own rows, or for a stack of noise.
Result<std::vector<float>> ProbeOutputs(const Weights& weights, Backend& backend);

}  // namespace reckv
