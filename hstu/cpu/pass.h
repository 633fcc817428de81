#pragma once

#include <optional>
#include <vector>

#include "hstu/backend.h"
#include "hstu/cpu/attention.h"
#include "hstu/cpu/backend.h"

namespace reckv::cpu {

// The stages of a forward pass on the CPU. Each has finished when it returns.
class CpuPass final : public Pass {
 public:
  explicit CpuPass(CpuBackend& backend);
  CpuPass(const CpuPass&) = delete;
  CpuPass& operator=(const CpuPass&) = delete;
  ~CpuPass() override;

  Stream stream() override { return nullptr; }
  Result<PagePool> ScratchPool(int32_t pages, int32_t page_size) override;
  Status Prepare(const PassPlan& plan, const PagePool& pool) override;
  Status Embed() override;
  Status Project(int layer) override;
  Status Mix(int layer) override;
  Status Head() override;
  Status ReadLogits(std::span<float> logits) override;

 private:
  // Calls `body` on all threads for each row from `first_row` on. It handles `columns` floats.
  void ForRows(int first_row, int columns, absl::FunctionRef<void(int row)> body);
  // The last layer's outputs matter only for candidates.
  int FirstLiveRow(int layer) const;
  void AddressKeysAndValues(int layer);
  void GatherCandidate(int row, float* sum) const;

  CpuBackend& backend_;
  const ModelConfig& config_;
  const Kernels& kernels_;
  ThreadPool& pool_;
  Workspace workspace_;

  const PassPlan* plan_ = nullptr;
  std::optional<Attention> attention_;
  std::vector<int> key_parts_;  // For each candidate.
  // Where each row's K and V go in this layer: into a page, or for a candidate into `own_kv_`.
  std::vector<std::byte*> key_rows_;
  std::vector<std::byte*> value_rows_;

  // A row for each row of the plan.
  Matrix x_;
  Matrix linear_input_;  // The normalised x; later, attention's result, normalised and gated.
  Matrix u_;
  Matrix q_;
  // For candidates alone.
  Matrix own_kv_;
  Matrix parts_;
  Matrix head_[2];  // The head's layers read one and write the other.
  float* scratch_ = nullptr;
};

}  // namespace reckv::cpu
