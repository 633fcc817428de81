#pragma once

#include <compare>
#include <cstdint>
#include <map>

#include "hstu/backend/cuda/capture.h"
#include "hstu/backend/cuda/stages.h"

namespace reckv::cuda {

// A workspace's CUDA graphs: for each bucket of rows, one for the last segment and one for all
// the others; for small buckets also one for each of those. They are recorded at open and never
// later, since a recording takes a request's time, and makes another thread's cudaDeviceSynchronize
// fail. The GPU must be current in every call.
class Graphs {
 public:
  // For one bucket. Nothing else may use the stream meanwhile.
  Status Record(Stages stages, int32_t rows);

  // Null if those segments were not recorded for that many rows.
  cudaGraphExec_t Find(int first, int end, int32_t rows) const;

 private:
  struct Key {
    int first;
    int end;
    int32_t rows;

    auto operator<=>(const Key&) const = default;  // NOLINT(modernize-use-nullptr)
  };

  Status Add(const Stages& stages, int first, int end);

  std::map<Key, Graph> graphs_;
};

}  // namespace reckv::cuda
