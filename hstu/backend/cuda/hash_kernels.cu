// The keys of vectors that a caller has on the GPU. A block takes one row.
#include "device/cuda/kernel_tools.cuh"
#include "hstu/backend/cuda/kernels.h"

namespace reckv::cuda {
namespace {

constexpr int kHashThreads = 64;

// SplitMix64's step.
__device__ uint64_t Scramble(uint64_t value) {
  value += 0x9E3779B97F4A7C15;
  value = (value ^ (value >> 30)) * 0xBF58476D1CE4E5B9;
  value = (value ^ (value >> 27)) * 0x94D049BB133111EB;
  return value ^ (value >> 31);
}

// The sum of a scrambled word for each element, which names its type, its column and its bits.
__global__ void HashRowsKernel(const HashRowsArgs args) {
  const HashedRow row = args.rows[blockIdx.x];
  uint64_t sum = 0;
  for (uint64_t column = threadIdx.x; column < static_cast<uint64_t>(args.width);
       column += kHashThreads) {
    const uint32_t bits = row.dtype == DType::kFp32
                              ? static_cast<const uint32_t*>(row.data)[column]
                              : static_cast<const uint16_t*>(row.data)[column];
    sum += Scramble(Scramble(static_cast<uint64_t>(row.dtype) << 56 | column << 32 | bits));
  }
  auto* const sums = reinterpret_cast<uint64_t*>(SharedMemory());
  sums[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int thread = 1; thread < kHashThreads; ++thread) sum += sums[thread];
  args.hashes[blockIdx.x] = sum;
}

}  // namespace

cudaError_t LaunchHashRows(const HashRowsArgs& args, int rows, cudaStream_t stream) {
  return Launch(HashRowsKernel, rows, kHashThreads, kHashThreads * sizeof(uint64_t), stream, args);
}

}  // namespace reckv::cuda
