#pragma once

#include <filesystem>

#include "hstu/weights.h"
#include "reckv/status.h"

namespace reckv {

// Reads a model folder and checks its two files against each other. The tensors stay in the mapped
// file, and only the lists of ids are read.
Result<Weights> LoadWeights(const std::filesystem::path& folder);

}  // namespace reckv
