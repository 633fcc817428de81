#pragma once

#include "hstu/weights/weights.h"
#include "reckv/model_diff.h"

namespace reckv {

// This is DiffModels, for weights that are already in memory and still have their linears.
Result<ModelDiff> DiffWeights(const Weights& before, const Weights& after, const Options& options);

}  // namespace reckv
