// What the model asks of CUDA. As with device/cuda/gpus.h, the linker chooses what is behind it.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>

#include "hstu/backend/backend.h"
#include "hstu/backend/workspace_pool.h"
#include "hstu/weights/weights.h"

namespace reckv::cuda {

struct BackendOptions {
  bool graphs = true;
  // Memory and graphs are made at open for so many passes at once, of up to so many rows.
  int reserved_passes = 0;
  int32_t reserved_rows = 0;
  bool stores_inputs = false;  // Those passes will meet an inputs codec.
  // Embedding tables move to the GPU, smallest first, while they fit in this. The others stay in
  // host memory or in the file. The default is a quarter of the GPU's free memory, which leaves
  // most to the cache.
  std::optional<size_t> table_budget_bytes;
  WorkspaceLimits workspaces;
};

// Copies the model to GPU `ordinal`. The bytes of `weights` must outlive the backend.
Result<std::unique_ptr<Backend>> OpenBackend(const Weights& weights, int ordinal,
                                             const BackendOptions& options);

}  // namespace reckv::cuda
