// Runs a kernel's threads as fibers. A warp runs until all its lanes are at a block barrier, so
// with one barrier too few some warp gets a whole phase ahead of the others.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <functional>

#include "reckv/types.h"

namespace reckv::sim {

// One kernel runs at a time, under the machine's lock.
void RunKernel(int gpu, const cudaLaunchConfig_t& config, const std::function<void()>& thread_body);

// The rest is for the code of the running kernel.

inline dim3 threadIdx;
inline dim3 blockIdx;
inline dim3 blockDim;
inline dim3 gridDim;

std::byte* SharedMemory();
// Aborts unless the bytes are aligned to their size, and within the block's shared memory.
void RequireShared(const void* address, size_t bytes);
// Aborts unless the bytes are aligned to their size, and within one of the GPU's allocations.
void RequireGlobal(const void* address, size_t bytes);

// Says whether any thread of the block brought a true `vote` to this barrier.
bool SyncBlock(bool vote = false);
void SyncWarp();
float ShuffleXor(unsigned lanes, float value, int distance);

// The target is garbage from the start of a copy, and gets its bytes only at the thread's wait.
void CopyAsync(void* shared, const void* global, bool present);
void WaitForCopies();

void LoadMatrices(bool transposed, uint32_t (&to)[4], const void* shared_row);
// kFp32 stands for tf32.
void Mma(DType dtype, float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);

}  // namespace reckv::sim
