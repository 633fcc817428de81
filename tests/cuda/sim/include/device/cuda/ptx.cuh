// Takes the place of device/cuda/ptx.cuh, and adds the built-in names of CUDA C++ that kernels
// use.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "base/float16.h"
#include "tests/cuda/sim/lanes.h"

namespace reckv::cuda {

using sim::blockDim;
using sim::blockIdx;
using sim::gridDim;
using sim::threadIdx;
using std::max;
using std::min;

inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline void __syncthreads() { sim::SyncBlock(); }
inline int __syncthreads_or(int vote) { return sim::SyncBlock(vote != 0) ? 1 : 0; }
inline void __syncwarp() { sim::SyncWarp(); }
inline float __shfl_xor_sync(unsigned lanes, float value, int distance) {
  return sim::ShuffleXor(lanes, value, distance);
}

inline uint32_t __shfl_xor_sync(unsigned lanes, uint32_t value, int distance) {
  return std::bit_cast<uint32_t>(sim::ShuffleXor(lanes, std::bit_cast<float>(value), distance));
}

struct Bf16 {
  uint16_t bits;
};
struct Fp16 {
  uint16_t bits;
};
struct Tf32 {};

inline float Widen(Bf16 value) { return Bf16ToFloat(value.bits); }
inline float Widen(Fp16 value) { return Fp16ToFloat(value.bits); }
inline void Narrow(float value, Bf16& to) { to.bits = FloatToBf16(value); }
inline void Narrow(float value, Fp16& to) { to.bits = FloatToFp16(value); }

inline uint32_t PackPair(Bf16 /*type*/, float low, float high) {
  return FloatToBf16(low) | uint32_t{FloatToBf16(high)} << 16;
}
inline uint32_t PackPair(Fp16 /*type*/, float low, float high) {
  return FloatToFp16(low) | uint32_t{FloatToFp16(high)} << 16;
}

using sim::CopyAsync;
using sim::SharedMemory;
using sim::WaitForCopies;

inline void LoadMatrices(uint32_t (&to)[4], const void* shared_row) {
  sim::LoadMatrices(false, to, shared_row);
}
inline void LoadMatricesTransposed(uint32_t (&to)[4], const void* shared_row) {
  sim::LoadMatrices(true, to, shared_row);
}

inline void Mma(Bf16 /*type*/, float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  sim::Mma(DType::kBf16, sum, a, b0, b1);
}
inline void Mma(Fp16 /*type*/, float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  sim::Mma(DType::kFp16, sum, a, b0, b1);
}
inline void Mma(Tf32 /*type*/, float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  sim::Mma(DType::kFp32, sum, a, b0, b1);
}

inline float Silu(float x, float divisor = 1) { return x / (divisor * (1 + std::exp(-x))); }

}  // namespace reckv::cuda
