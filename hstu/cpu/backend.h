#pragma once

#include <memory>
#include <vector>

#include "base/mutex.h"
#include "hstu/backend.h"
#include "hstu/cpu/kernels.h"
#include "hstu/cpu/linear.h"
#include "hstu/cpu/thread_pool.h"
#include "hstu/weights.h"
#include "storage/arena.h"

namespace reckv::cpu {

// The memory of one pass. It only grows, and later passes reuse it.
struct Workspace {
  Arena activations;
  Arena pages;
};

class CpuBackend final : public Backend {
 public:
  struct Layer {
    NormWeights input_norm;
    PackedLinear v, k, u, q;
    NormWeights output_norm;
    PackedLinear proj;
  };

  // `weights` must outlive the backend.
  static Result<std::unique_ptr<Backend>> Create(const Weights& weights, int threads,
                                                 const Kernels& kernels);

  Result<std::unique_ptr<Pass>> StartPass() override;

 private:
  friend class CpuPass;

  CpuBackend(const Weights& weights, const Kernels& kernels)
      : weights_(weights), kernels_(kernels) {}
  Status Pack();
  NormWeights WidenNorm(const Affine& norm, int size);

  Workspace TakeWorkspace();
  void ReturnWorkspace(Workspace workspace);

  const Weights& weights_;
  const Kernels& kernels_;
  std::unique_ptr<ThreadPool> pool_;

  std::vector<Layer> layers_;
  std::vector<PackedLinear> head_;
  Arena packed_;
  std::vector<std::vector<float>> norms_;

  Mutex mutex_;
  std::vector<Workspace> idle_ ABSL_GUARDED_BY(mutex_);
  size_t workspaces_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace reckv::cpu
