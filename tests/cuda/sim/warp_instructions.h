// The instructions that a warp executes as one, after the fragment tables of the PTX manual.
#pragma once

#include <cstdint>

#include "reckv/types.h"

namespace reckv::sim {

inline constexpr int kWarpLanes = 32;

// Each lane leaves its inputs here, and finds its outputs when all have. The two never share an
// array, because a lane may reach the next instruction before another has read its result.
struct WarpOperands {
  // shfl.sync.bfly
  void ShuffleXor();
  float values[kWarpLanes];
  int distance;
  float shuffled[kWarpLanes];

  // ldmatrix.m8n8.x4
  void LoadMatrices(bool transposed);
  const void* rows[kWarpLanes];
  uint32_t loaded[kWarpLanes][4];

  // mma.m16n8k16.row.col, without the addend.
  void Mma(DType dtype);
  // mma.m16n8k8.row.col of tf32, likewise.
  void MmaTf32();
  uint32_t a[kWarpLanes][4];
  uint32_t b[kWarpLanes][2];
  float sums[kWarpLanes][4];
};

}  // namespace reckv::sim
