#include "hstu/backend/cuda/graphs.h"

#include <utility>

namespace reckv::cuda {

Status Graphs::Record(Stages stages, int32_t rows) {
  // With more rows, a layer keeps the GPU busy for as long as its launches take.
  constexpr int32_t kMaxRowsOfLayerGraphs = 512;
  const int layers = stages.model.config.num_layers;
  stages.rows = {.all = rows, .candidates = rows};
  RECKV_RETURN_IF_ERROR(Add(stages, 0, layers));
  if (layers > 1 && rows <= kMaxRowsOfLayerGraphs) {
    for (int layer = 0; layer < layers; ++layer)
      RECKV_RETURN_IF_ERROR(Add(stages, layer, layer + 1));
  }
  return Add(stages, layers, layers + 1);
}

cudaGraphExec_t Graphs::Find(int first, int end, int32_t rows) const {
  const auto found = graphs_.find({first, end, rows});
  return found == graphs_.end() ? nullptr : found->second.get();
}

Status Graphs::Add(const Stages& stages, int first, int end) {
  const auto launch = [&] { return RunStages(stages, first, end, stages.model.config.num_layers); };
  RECKV_ASSIGN_OR_RETURN(Graph graph, Capture(stages.model.gpu.ordinal, stages.stream, launch));
  graphs_.emplace(Key{first, end, stages.rows.all}, std::move(graph));
  return {};
}

}  // namespace reckv::cuda
