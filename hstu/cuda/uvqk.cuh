#pragma once

#include "hstu/cuda/kernels.h"
#include "runtime/cuda/kernel_tools.cuh"

namespace reckv::cuda {

// Where `part` of `row` starts in uvqk.
__device__ inline int64_t PartOffset(const Dimensions& dims, int64_t row, Part part) {
  return (row * kParts + part) * dims.width;
}

}  // namespace reckv::cuda
