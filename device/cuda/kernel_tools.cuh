// What the kernel files share: vector loads, sums over a warp, and launching.
#pragma once

#include <cuda_runtime.h>

#include "device/cuda/ptx.cuh"
#include "reckv/types.h"

namespace reckv::cuda {

inline constexpr int kWarp = 32;

__device__ inline float Widen(float value) { return value; }
__device__ inline void Narrow(float value, float& to) { to = value; }

// N neighbouring elements, moved by one instruction.
template <typename T, int N>
struct alignas(sizeof(T) * N) Packed {
  T at[N];
};
template <int N>
using Floats = Packed<float, N>;

template <int N, typename T>
__device__ Floats<N> Load(const T* from) {
  const Packed<T, N> packed = *reinterpret_cast<const Packed<T, N>*>(from);
  Floats<N> values;
#pragma unroll
  for (int i = 0; i < N; ++i) values.at[i] = Widen(packed.at[i]);
  return values;
}

template <int N, typename T>
__device__ void Store(const Floats<N>& values, T* to) {
  Packed<T, N> packed;
#pragma unroll
  for (int i = 0; i < N; ++i) Narrow(values.at[i], packed.at[i]);
  *reinterpret_cast<Packed<T, N>*>(to) = packed;
}

// Every lane of the warp must call this, and each gets the total.
__device__ inline float WarpSum(float value) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(0xFFFFFFFF, value, distance);
  }
  return value;
}

template <typename Args>
cudaError_t Launch(void (*kernel)(Args), dim3 grid, int threads, size_t shared_bytes,
                   cudaStream_t stream, const Args& args) {
  cudaLaunchConfig_t config = {};
  config.gridDim = grid;
  config.blockDim = dim3(threads);
  config.dynamicSmemBytes = shared_bytes;
  config.stream = stream;
  return cudaLaunchKernelEx(&config, kernel, args);
}

// Calls `use` with a value of the type that `dtype` names.
template <typename Use>
auto WithElement(DType dtype, Use use) {
  if (dtype == DType::kBf16) return use(Bf16{});
  return dtype == DType::kFp16 ? use(Fp16{}) : use(float{});
}

}  // namespace reckv::cuda
