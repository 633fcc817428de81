#pragma once

#include <compare>
#include <cstdint>
#include <map>

#include "device/cuda/api.h"
#include "hstu/cuda/stages.h"

namespace reckv::cuda {

// A workspace's CUDA graphs: for each bucket of rows, one for each segment, and one for all but the
// last. They are recorded at open and never later, since a recording takes a request's time, and
// makes another thread's cudaDeviceSynchronize fail. The GPU must be current in every call.
class Graphs {
 public:
  // For up to the rows that `stages` has. Nothing else may use its stream meanwhile.
  Status Record(Stages stages);

  // Null if those segments were not recorded for that many rows.
  cudaGraphExec_t Find(int first, int end, int32_t rows) const;

 private:
  static cudaError_t Destroy(cudaGraphExec_t graph) {
    const std::shared_lock lock(AllocatorLock());
    return cudaGraphExecDestroy(graph);
  }

  using Graph = Owned<cudaGraphExec_t, Destroy>;
  struct Key {
    int first;
    int end;
    int32_t rows;

    auto operator<=>(const Key&) const = default;  // NOLINT(modernize-use-nullptr)
  };

  Status Add(const Stages& stages, int first, int end);
  static Result<Graph> Capture(const Stages& stages, int first, int end);

  std::map<Key, Graph> graphs_;
};

}  // namespace reckv::cuda
