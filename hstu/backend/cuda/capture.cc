#include "hstu/backend/cuda/capture.h"

#include <algorithm>
#include <array>
#include <new>
#include <vector>

namespace reckv::cuda {
namespace {

Result<Graph> CaptureOnce(int ordinal, cudaStream_t stream, absl::FunctionRef<Status()> launch) {
  // The default mode would forbid other threads to use CUDA freely.
  RECKV_CUDA_TRY(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
  Status launched;
  try {
    launched = launch();
  } catch (const std::bad_alloc&) {  // The capture must still be ended.
    launched = {StatusCode::kResourceExhausted, "out of memory"};
  }
  cudaGraph_t graph = nullptr;
  const Status ended = Check(cudaStreamEndCapture(stream, &graph), "cudaStreamEndCapture");
  const Owned<cudaGraph_t, cudaGraphDestroy> owner(graph, {ordinal});
  RECKV_RETURN_IF_ERROR(launched);
  RECKV_RETURN_IF_ERROR(ended);

  cudaGraphExec_t handle = nullptr;
  Graph executable;  // Destroying it takes the lock, so it must outlive that.
  const std::shared_lock lock(AllocatorLock());  // An executable graph takes device memory.
  RECKV_CUDA_TRY(cudaGraphInstantiateWithFlags(&handle, graph, 0));
  executable = Graph(handle, {ordinal});
  RECKV_CUDA_TRY(cudaGraphUpload(handle, stream));  // Or its first launch would.
  return executable;
}

}  // namespace

Result<Graph> Capture(int ordinal, cudaStream_t stream, absl::FunctionRef<Status()> launch) {
  // Another thread can spoil a recording by synchronising the device, so one failure is not final.
  constexpr int kAttempts = 3;
  Result<Graph> graph = CaptureOnce(ordinal, stream, launch);
  for (int attempt = 1; attempt < kAttempts && !graph.ok(); ++attempt)
    graph = CaptureOnce(ordinal, stream, launch);
  return graph;
}

Result<int> Race(int ordinal, cudaStream_t stream, std::span<const Graph> graphs) {
  constexpr int kRounds = 2;
  // A round before those loads the kernels, and lets the host get ahead of the GPU.
  std::vector<OwnedEvent> ends;
  for (size_t run = 0; run < (1 + kRounds) * graphs.size(); ++run) {
    RECKV_ASSIGN_OR_RETURN(ends.emplace_back(), MakeEvent(ordinal, /*timed=*/true));
    RECKV_CUDA_TRY(cudaGraphLaunch(graphs[run % graphs.size()].get(), stream));
    RECKV_CUDA_TRY(cudaEventRecord(ends.back().get(), stream));
  }
  RECKV_CUDA_TRY(cudaStreamSynchronize(stream));

  int fastest = 0;
  float to_beat_ms = 0;
  for (int i = 0; i < std::ssize(graphs); ++i) {
    std::array<float, kRounds> ms = {};
    for (int round = 0; round < kRounds; ++round) {
      const size_t run = (1 + round) * graphs.size() + i;
      RECKV_CUDA_TRY(cudaEventElapsedTime(&ms[round], ends[run - 1].get(), ends[run].get()));
    }
    const float score_ms = i == 0 ? std::ranges::min(ms) : std::ranges::max(ms);
    if (i > 0 && score_ms >= to_beat_ms) continue;
    fastest = i;
    to_beat_ms = score_ms;
  }
  return fastest;
}

}  // namespace reckv::cuda
