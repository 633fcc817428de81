#include "hstu/cuda/graphs.h"

#include <new>
#include <utility>

namespace reckv::cuda {

Status Graphs::Record(Stages stages) {
  const int layers = stages.model.config.num_layers;
  const int32_t most_rows = stages.rows.all;
  for (int32_t rows = BucketRows(1); rows <= most_rows; rows = BucketRows(rows + 1)) {
    stages.rows = {.all = rows, .candidates = rows};
    if (layers > 1) RECKV_RETURN_IF_ERROR(Add(stages, 0, layers));
    for (int segment = 0; segment <= layers; ++segment)
      RECKV_RETURN_IF_ERROR(Add(stages, segment, segment + 1));
  }
  return {};
}

cudaGraphExec_t Graphs::Find(int first, int end, int32_t rows) const {
  const auto found = graphs_.find({first, end, rows});
  return found == graphs_.end() ? nullptr : found->second.get();
}

Status Graphs::Add(const Stages& stages, int first, int end) {
  // Another thread can spoil a recording by synchronising the device, so one failure is not final.
  constexpr int kAttempts = 3;
  Result<Graph> graph = Capture(stages, first, end);
  for (int attempt = 1; attempt < kAttempts && !graph.ok(); ++attempt)
    graph = Capture(stages, first, end);
  RECKV_RETURN_IF_ERROR(graph.status());
  graphs_.emplace(Key{first, end, stages.rows.all}, *std::move(graph));
  return {};
}

Result<Graphs::Graph> Graphs::Capture(const Stages& stages, int first, int end) {
  const int ordinal = stages.model.gpu.ordinal;
  // The default mode would forbid other threads to use CUDA freely.
  RECKV_CUDA_TRY(cudaStreamBeginCapture(stages.stream, cudaStreamCaptureModeRelaxed));
  Status launched;
  try {
    launched = RunStages(stages, first, end, stages.model.config.num_layers);
  } catch (const std::bad_alloc&) {  // The capture must still be ended.
    launched = {StatusCode::kResourceExhausted, "out of memory"};
  }
  cudaGraph_t graph = nullptr;
  const Status ended = Check(cudaStreamEndCapture(stages.stream, &graph), "cudaStreamEndCapture");
  const Owned<cudaGraph_t, cudaGraphDestroy> owner(graph, {ordinal});
  RECKV_RETURN_IF_ERROR(launched);
  RECKV_RETURN_IF_ERROR(ended);

  const std::shared_lock lock(AllocatorLock());  // An executable graph takes device memory.
  cudaGraphExec_t handle = nullptr;
  RECKV_CUDA_TRY(cudaGraphInstantiateWithFlags(&handle, graph, 0));
  Graph executable(handle, {ordinal});
  RECKV_CUDA_TRY(cudaGraphUpload(handle, stages.stream));  // Or its first launch would.
  return executable;
}

}  // namespace reckv::cuda
