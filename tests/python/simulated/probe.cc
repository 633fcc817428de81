// The bindings' CUDA calls over the simulator, and the kernels that test_streams.py launches
// through ctypes in the place of PyTorch's.
#include <cuda_runtime.h>

#include <cstring>

#include "tests/cuda/sim/machine.h"

namespace {

cudaError_t cudaMallocAsync(void** memory, size_t bytes, cudaStream_t /*stream*/) {
  return cudaMalloc(memory, bytes);
}

// When the stream gets there. A kernel that reads the memory later finds it spoiled.
cudaError_t cudaFreeAsync(void* memory, cudaStream_t stream) {
  const reckv::sim::Call call;
  return call->Launch(stream, [memory, gpu = call->CurrentGpu()] {
    std::memset(memory, -1, sizeof(int32_t));
    reckv::sim::Require(reckv::sim::machine().gpus[gpu].memory.Free(memory), "a double free");
    --reckv::sim::machine().counters.live_resources;
  });
}

}  // namespace

#include "python/src/gpu.cc"  // NOLINT(bugprone-suspicious-include): it needs the two above.

#pragma GCC visibility push(default)
extern "C" {

void ProbeReset(uint32_t seed) { reckv::sim::Reset({.seed = seed}); }
int64_t ProbeLiveResources() { return reckv::sim::ReadCounters().live_resources; }

cudaStream_t ProbeNewStream() {
  const reckv::sim::Call call;
  return call->AddStream(0);
}

int ProbeCopy(cudaStream_t stream, void* to, const void* from, size_t bytes) {
  return reckv::sim::Call()->Launch(stream, [=] { std::memcpy(to, from, bytes); });
}

int ProbeSynchronize(cudaStream_t stream) { return cudaStreamSynchronize(stream); }

}  // extern "C"
#pragma GCC visibility pop
