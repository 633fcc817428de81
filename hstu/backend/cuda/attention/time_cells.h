// Turns a layer's time biases into the table that the fused attention kernel reads.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "hstu/backend/cuda/kernels.h"

namespace reckv::cuda {

// `biases` has rows of one more than `bounds`. Gives the cells, and sets all of `table` but `at`.
std::vector<TimeCell> MakeTimeCells(std::span<const int64_t> bounds, std::span<const float> biases,
                                    TimeCells& table);

}  // namespace reckv::cuda
