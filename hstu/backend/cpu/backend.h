#pragma once

#include <initializer_list>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "hstu/backend/backend.h"
#include "hstu/backend/cpu/balance.h"
#include "hstu/backend/cpu/kernels.h"
#include "hstu/backend/cpu/linear.h"
#include "hstu/backend/cpu/pair_bias.h"
#include "hstu/backend/cpu/thread_pool.h"
#include "hstu/backend/workspace_pool.h"
#include "hstu/weights/weights.h"
#include "storage/arena.h"

namespace reckv::cpu {

// The memory of one pass. Later passes reuse it, until WorkspacePool releases it.
struct Workspace {
  struct Buffer {
    Arena arena;
    size_t needed_bytes = 0;
  };

  size_t held_bytes() const { return activations.arena.size() + pages.arena.size(); }
  size_t TakeNeededBytes() {
    return std::exchange(activations.needed_bytes, 0) + std::exchange(pages.needed_bytes, 0);
  }
  void ReleaseMemory() { *this = {}; }

  Buffer activations;
  Buffer pages;
};

class CpuBackend final : public Backend {
 public:
  struct Layer {
    NormWeights input_norm;
    // The last layer's U and Q are in no block's key, so they have no say in how its `input_norm`
    // is balanced. If they would change that, their own input goes through this norm.
    std::optional<NormWeights> uq_norm;
    PackedLinear v, k, u, q;
    NormWeights output_norm;
    PackedLinear proj;
    std::optional<PairBias> bias;
    LayerBalance balance;
  };

  // `weights` must outlive the backend.
  static Result<std::unique_ptr<CpuBackend>> Create(const Weights& weights, int threads,
                                                    const Kernels& kernels);

  Result<std::unique_ptr<Pass>> StartPass() override;

  std::span<const Layer> layers() const { return layers_; }

 private:
  friend class CpuPass;

  CpuBackend(const Weights& weights, const Kernels& kernels)
      : weights_(weights), kernels_(kernels) {}
  Status Pack();
  // Also gives the factors for the columns of `next`, the weights that take its output.
  std::pair<NormWeights, std::vector<float>> PrepareNorm(const Affine& norm, int size,
                                                         std::initializer_list<Tensor> next);

  WorkspacePool<Workspace>::Lease TakeWorkspace();

  const Weights& weights_;
  const Kernels& kernels_;
  std::unique_ptr<ThreadPool> pool_;

  std::vector<Layer> layers_;
  PackedLinears packed_;
  PackedLinears head_;  // Always in fp32: it is small, and nothing rounds after it.
  std::vector<std::vector<float>> norms_;

  WorkspacePool<Workspace> workspaces_{WorkspaceLimits()};
};

}  // namespace reckv::cpu
