#pragma once

#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "hstu/backend/backend.h"
#include "hstu/backend/cpu/attention.h"
#include "hstu/backend/cpu/backend.h"

namespace reckv::cpu {

// The stages of a forward pass on the CPU. Each has finished when it returns.
class CpuPass final : public Pass {
 public:
  explicit CpuPass(CpuBackend& backend);

  Stream stream() override { return nullptr; }
  Result<PagePool> ScratchPool(int32_t pages, int32_t page_size, int layers) override;
  Status Prepare(const PassPlan& plan, const PagePool& pool) override;
  Status RunSegments(int first, int end) override {
    return RunStages(*this, first, end, config_.num_layers);
  }
  Status Restore(int layer) override;
  void YieldTo(Preemption& preemption) override { preemption_ = &preemption; }
  Status ReadOutputs(std::span<float> outputs) override;

  Status Embed();
  Status Project(int layer);
  Status Mix(int layer);
  Status Head();

 private:
  // Calls `body` on all threads for each row in a range. It handles `columns` floats.
  void ForRows(int first_row, int end_row, int columns, absl::FunctionRef<void(int row)> body);
  // The last layer's outputs matter only for candidates.
  int FirstLiveRow(int layer) const;
  // x, normed and ready for the layer's linear. `x` may be that row of `linear_input_`.
  void Norm(const NormWeights& norm, const float* x, int row);
  void AddressKeysAndValues(int layer);
  // These two are in pass_inputs.cc, with Restore.
  void AddressInputs();
  void StoreInput(int layer, int row);
  void GatherCandidate(int layer, int row, float* sum) const;
  // Turns a row's attention, the last part of its row of `linear_input_`, into the projection's
  // input.
  void Gate(int layer, int row);
  LinearJob KvJob(const PackedLinear& weights, std::vector<std::byte*>& rows) const;

  CpuBackend& backend_;
  const ModelConfig& config_;
  const Kernels& kernels_;
  ThreadPool& pool_;
  const WorkspacePool<Workspace>::Lease workspace_;

  Preemption* preemption_ = nullptr;  // Embed ignores it, since that holds the weights file.
  const PassPlan* plan_ = nullptr;
  std::optional<Attention> attention_;
  std::vector<int> key_parts_;  // For each candidate.
  // Where each row's K and V go in this layer: into a page, or for a candidate into `own_kv_`.
  std::vector<std::byte*> key_rows_;
  std::vector<std::byte*> value_rows_;

  // For each history row, where its input goes within a layer of slots, or -1. May be empty.
  std::vector<int64_t> input_offsets_;

  // A row for each row of the plan. The first two then have one for each restored row.
  Matrix x_;
  // The normalised x; later, attention's result, normalised and gated.
  LinearInput linear_input_;
  Matrix u_;
  Matrix q_;
  // For candidates alone.
  Matrix own_kv_;
  Matrix parts_;
  Matrix head_[2];  // The head's layers read one and write the other.
  float* scratch_ = nullptr;
};

}  // namespace reckv::cpu
