// Lends each pass a workspace, and makes the right GPU current for whichever thread runs it.
#include "hstu/backend/cuda/cuda_backend.h"

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "base/units.h"
#include "hstu/backend/cuda/device_model.h"
#include "hstu/backend/cuda/workspace.h"

namespace reckv::cuda {
namespace {

using Lease = WorkspacePool<Workspace>::Lease;

// A pass of more rows keeps the GPU busy for far longer than its launches take.
constexpr int32_t kMaxReservedRows = 32'768;
// Of the GPU's free memory, one part in so many may go to buffers and graphs. The rest is for the
// cache.
constexpr size_t kReservedShare = 8;

// Nothing, if even the smallest passes would take too much.
std::optional<PassSizes> SizesToReserve(const DeviceModel& model, const BackendOptions& options,
                                        size_t budget_bytes) {
  const int32_t wanted =
      options.reserved_passes > 0 ? std::min(options.reserved_rows, kMaxReservedRows) : 0;
  std::optional<PassSizes> sizes;
  int32_t rows = wanted;
  for (; rows > 0; rows /= 2, sizes.reset()) {
    sizes = PassSizes::Reserved(model, rows, options.stores_inputs);
    const size_t bytes = options.reserved_passes * Workspace::DeviceBytesToReserve(model, *sizes);
    if (bytes <= budget_bytes) break;
  }
  if (rows < wanted) {
    LogInfo(
        "GPU %d is short of memory, so passes of over %d tokens will allocate theirs and use no "
        "graphs; lower cuda_passes to raise that",
        model.gpu.ordinal, rows);
  }
  return sizes;
}

// All workspaces take the same algorithms, so that a request's outputs do not depend on which it
// gets.
Status ChooseAlgorithms(std::span<const Lease> workspaces, int32_t rows) {
  // Timing larger products would slow the loading, and those fill the GPU under any algorithm.
  constexpr int32_t kMaxTimedRows = 1024;
  if (rows > kMaxTimedRows) return {};
  const Stages& first = workspaces[0]->stages();
  for (const std::vector<Product>& products : first.LargeProducts(rows)) {
    RECKV_ASSIGN_OR_RETURN(const int rank, first.linears.FindFastest(products, first.stream));
    for (const Lease& workspace : workspaces)
      RECKV_RETURN_IF_ERROR(workspace->stages().linears.Prefer(products[0], rank));
  }
  return {};
}

// Small passes gain the most from graphs, and get theirs first.
Status RecordGraphs(const DeviceModel& model, std::span<const Lease> workspaces, int32_t most_rows,
                    size_t budget_bytes) {
  // Only the free memory tells what graphs take, and others may allocate meanwhile. So a bucket is
  // charged no more than this, which is several times what it should need.
  const size_t most_bucket_bytes = workspaces.size() * (model.config.num_layers + 2) * kMiB;
  size_t spent_bytes = 0;
  for (int32_t rows = BucketRows(1); rows <= most_rows; rows = BucketRows(rows + 1)) {
    if (spent_bytes >= budget_bytes) {
      LogInfo("GPU %d is short of memory, so passes of %d tokens or more will use no graphs",
              model.gpu.ordinal, rows);
      break;
    }
    RECKV_RETURN_IF_ERROR(ChooseAlgorithms(workspaces, rows));
    RECKV_ASSIGN_OR_RETURN(const size_t before, FreeBytes());
    for (const Lease& workspace : workspaces) RECKV_RETURN_IF_ERROR(workspace->RecordGraphs(rows));
    RECKV_ASSIGN_OR_RETURN(const size_t after, FreeBytes());
    spent_bytes += std::min(before - std::min(before, after), most_bucket_bytes);
  }
  return {};
}

class CudaPass final : public Pass {
 public:
  CudaPass(int ordinal, Lease workspace) : ordinal_(ordinal), workspace_(std::move(workspace)) {}

  Stream stream() override { return workspace_->stream(); }

  Result<PagePool> ScratchPool(int32_t pages, int32_t page_size, int layers) override {
    return Run("reckv scratch pool", &Workspace::ScratchPool, pages, page_size, layers);
  }
  Status Prepare(const PassPlan& plan, const PagePool& pool) override {
    return Run("reckv prepare", &Workspace::Prepare, plan, pool);
  }
  Status RunSegments(int first, int end) override {
    return Run("reckv layers", &Workspace::RunSegments, first, end);
  }
  Status Restore(int layer) override { return Run("reckv restore", &Workspace::Restore, layer); }
  Status Throttle() override { return Run("reckv throttle", &Workspace::Throttle); }
  Status ReadOutputs(std::span<float> outputs) override {
    return Run("reckv read outputs", &Workspace::ReadOutputs, outputs);
  }

 private:
  template <typename Outcome, typename... Parameters, typename... Args>
  Outcome Run(const char* name, Outcome (Workspace::*stage)(Parameters...), const Args&... args) {
    const TraceRange range(name);
    RECKV_ON_GPU(ordinal_);
    return (*workspace_.*stage)(args...);
  }

  const int ordinal_;
  const Lease workspace_;
};

class CudaBackend final : public Backend {
 public:
  CudaBackend(DeviceModel model, const BackendOptions& options)
      : model_(std::move(model)), workspaces_(options.workspaces) {}

  int ordinal() const { return model_.gpu.ordinal; }

  Status Reserve(const BackendOptions& options) {
    RECKV_ON_GPU(ordinal());
    RECKV_ASSIGN_OR_RETURN(const size_t free_bytes, FreeBytes());
    const size_t budget_bytes = free_bytes / kReservedShare;
    const std::optional<PassSizes> sizes =
        SizesToReserve(model_, options, options.graphs ? budget_bytes / 4 * 3 : budget_bytes);
    std::vector<Lease> opened;
    // At least one, so that a broken cuBLASLt is found now and not by a request.
    for (int i = 0; i < (sizes ? options.reserved_passes : 1); ++i) {
      RECKV_ASSIGN_OR_RETURN(std::unique_ptr<Workspace> workspace,
                             Workspace::Open(model_, sizes.has_value()));
      if (sizes) RECKV_RETURN_IF_ERROR(workspace->Reserve(*sizes));
      opened.push_back(workspaces_.Add(std::move(workspace)));
    }
    if (!sizes || !options.graphs) return {};
    const size_t buffer_bytes = opened.size() * Workspace::DeviceBytesToReserve(model_, *sizes);
    const Status recorded =
        RecordGraphs(model_, opened, sizes->rows.all, budget_bytes - buffer_bytes);
    if (!recorded.ok()) {
      LogWarning(
          "a CUDA graph could not be recorded, so some passes launch their kernels one by one: %s",
          recorded.message());
    }
    return {};
  }

  Result<std::unique_ptr<Pass>> StartPass() override {
    RECKV_ASSIGN_OR_RETURN(Lease workspace, Take());
    return {std::make_unique<CudaPass>(ordinal(), std::move(workspace))};
  }

  bool HoldsTable(int32_t table) const override { return model_.tables[table].device != nullptr; }

  Result<std::vector<uint64_t>> HashRows(std::span<const Vectors> matrices,
                                         Stream stream) override {
    RECKV_ASSIGN_OR_RETURN(const Lease workspace, Take());
    RECKV_ON_GPU(ordinal());
    return workspace->HashRows(matrices, static_cast<cudaStream_t>(stream));
  }

 private:
  Result<Lease> Take() {
    if (Lease idle = workspaces_.TakeIdle(&Workspace::is_reserved); !idle.empty()) return idle;
    RECKV_ON_GPU(ordinal());
    RECKV_ASSIGN_OR_RETURN(std::unique_ptr<Workspace> workspace,
                           Workspace::Open(model_, /*to_reserve=*/false));
    return workspaces_.Add(std::move(workspace));
  }

  const DeviceModel model_;
  WorkspacePool<Workspace> workspaces_;
};

}  // namespace

Result<std::unique_ptr<Backend>> OpenBackend(const Weights& weights, int ordinal,
                                             const BackendOptions& options) {
  RECKV_ASSIGN_OR_RETURN(DeviceModel model, DeviceModel::Load(weights, ordinal, options));
  auto backend = std::make_unique<CudaBackend>(std::move(model), options);
  RECKV_RETURN_IF_ERROR(backend->Reserve(options));
  return {std::move(backend)};
}

}  // namespace reckv::cuda
