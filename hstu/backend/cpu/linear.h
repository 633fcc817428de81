// Linear layers on all threads: packing their weights, and cutting their work into tasks.
#pragma once

#include <span>
#include <vector>

#include "hstu/backend/cpu/kernels.h"
#include "hstu/backend/cpu/thread_pool.h"
#include "hstu/weights/weights.h"
#include "storage/arena.h"

namespace reckv::cpu {

struct LinearSource {
  Affine layer;
  std::span<const float> input_factors = {};  // For kInt16: multiply the weights' columns.
};

struct PackedLinears {
  std::vector<PackedLinear> linears;
  Arena memory;
  std::vector<std::vector<PanelSurvey>> surveys;
};

// Give `sources` in their order of use: while one runs, the start of the next is prefetched.
Result<PackedLinears> PackLinears(const Kernels& kernels, ThreadPool& pool,
                                  std::span<const LinearSource> sources);

// Readies a row of floats for RunLinears, in place.
void QuantizeRow(const Kernels& kernels, const LinearInput& input, int row, int size);

// Runs `jobs`, whose weights have one shape, on rows [first_row, first_row + rows).
void RunLinears(const Kernels& kernels, ThreadPool& pool, std::span<const LinearJob> jobs,
                int first_row, int rows);

}  // namespace reckv::cpu
