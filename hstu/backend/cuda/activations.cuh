// Small pieces of the model's arithmetic that several kernels share.
#pragma once

#include <cmath>

#include "device/cuda/kernel_tools.cuh"
#include "hstu/backend/cuda/kernels.h"

namespace reckv::cuda {

// Where `part` of `row` starts in uvqk.
__device__ inline int64_t PartOffset(const Dimensions& dims, int64_t row, Part part) {
  return (row * kParts + part) * dims.width;
}

__device__ inline float BiasAt(const BiasTable& table, int head, int column) {
  if (table.values == nullptr) return 0;
  return table.values[int64_t{head} * table.head_stride + min(column, table.columns - 1)];
}

// Neither of these uses fmaxf, which would turn a NaN into a plausible score.
__device__ inline float Apply(Nonlinearity nonlinearity, float value) {
  if (nonlinearity == Nonlinearity::kGelu) return value * (0.5F + 0.5F * erff(value * 0.70710678F));
  return nonlinearity == Nonlinearity::kRelu && value < 0 ? 0 : value;
}
// What brings a row with this sum of squares to length 1.
__device__ inline float UnitScale(float squares) {
  constexpr float kLeastLength = 1e-6F;
  const float length = sqrtf(squares);
  return 1 / (length < kLeastLength ? kLeastLength : length);
}

}  // namespace reckv::cuda
