// Records launches as a CUDA graph, and times such graphs. The GPU must be current in every call.
#pragma once

#include <span>

#include "absl/functional/function_ref.h"
#include "device/cuda/api.h"

namespace reckv::cuda {

using Graph = Owned<cudaGraphExec_t, UnderAllocatorLock<cudaGraphExecDestroy, cudaGraphExec_t>>;

// What `launch` queues on `stream`, which nothing else may use meanwhile.
Result<Graph> Capture(int ordinal, cudaStream_t stream, absl::FunctionRef<Status()> launch);

// Runs the graphs in turn, a few times, and gives the index of the fastest. The GPU may be serving
// meanwhile, so the first keeps its place unless another's worst run beats its best.
Result<int> Race(int ordinal, cudaStream_t stream, std::span<const Graph> graphs);

}  // namespace reckv::cuda
