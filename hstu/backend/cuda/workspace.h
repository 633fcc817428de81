#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <span>
#include <tuple>
#include <vector>

#include "hstu/backend/backend.h"
#include "hstu/backend/cuda/capture.h"
#include "hstu/backend/cuda/device_model.h"
#include "hstu/backend/cuda/linears.h"
#include "hstu/backend/cuda/pass_layout.h"
#include "hstu/backend/cuda/stages.h"

namespace reckv::cuda {

// The stream, memory and graphs of one pass at a time; see Pass for the contract. A pass within the
// reserved sizes allocates nothing and replays graphs. A larger one takes extra memory, which stays
// until it is released, and launches its kernels one by one. The model's GPU must be current in
// every call, but those of WorkspacePool.
class Workspace {
 public:
  static Result<std::unique_ptr<Workspace>> Open(const DeviceModel& model, bool to_reserve);

  Workspace(const DeviceModel& model, OwnedStream stream, OwnedEvent inputs_sent,
            OwnedEvent throttled, std::unique_ptr<Linears> linears);
  ~Workspace() { Drain(stream_); }

  // These are for a new workspace.
  static size_t DeviceBytesToReserve(const DeviceModel& model, const PassSizes& sizes);
  Status Reserve(const PassSizes& sizes);
  const Stages& stages() const { return stages_; }
  // Records one bucket's graphs: one for the last segment and one for all the others, and for a
  // small bucket also one for each of those. Call it only at open, since a recording takes a
  // request's time, and makes another thread's cudaDeviceSynchronize fail.
  Status RecordGraphs(int32_t rows);
  bool is_reserved() const { return reserved_.rows.all > 0; }

  cudaStream_t stream() const { return stream_.get(); }

  // For WorkspacePool. They count the extra memory, pinned and device together.
  size_t held_bytes() const;
  size_t TakeNeededBytes();
  void ReleaseMemory();

  Result<std::vector<uint64_t>> HashRows(std::span<const Vectors> matrices, cudaStream_t after);
  Result<PagePool> ScratchPool(int32_t pages, int32_t page_size, int layers);
  Status Prepare(const PassPlan& plan, const PagePool& pool);
  Status RunSegments(int first, int end);
  Status Restore(int layer) { return stages_.Restore(layer); }
  Status Throttle();
  Status ReadOutputs(std::span<float> outputs);

 private:
  template <typename Memory, Result<Memory> (*kAllocate)(int, size_t)>
  struct Buffer {
    static constexpr auto Allocate = kAllocate;

    Memory reserved;
    size_t reserved_bytes = 0;
    Memory extra;
    size_t extra_bytes = 0;
    size_t needed_bytes = 0;
  };
  using HostBuffer = Buffer<PinnedMemory, AllocatePinned>;
  using DeviceBuffer = Buffer<DeviceMemory, AllocateDevice>;

  static void ForEachBuffer(auto& workspace, const auto& visit) {
    visit(workspace.host_inputs_);
    visit(workspace.host_outputs_);
    visit(workspace.device_inputs_);
    visit(workspace.activations_);
    visit(workspace.scratch_pages_);
  }

  Result<std::byte*> Obtain(auto& buffer, size_t bytes);
  Status WarmUp();
  Status Run(int first, int end, int32_t rows);

  const DeviceModel& model_;
  const OwnedStream stream_;
  const OwnedEvent inputs_sent_;  // After which host_inputs_ may be rewritten.
  const OwnedEvent throttled_;
  const std::unique_ptr<Linears> linears_;

  HostBuffer host_inputs_;
  HostBuffer host_outputs_;
  DeviceBuffer device_inputs_;
  DeviceBuffer activations_;
  DeviceBuffer scratch_pages_;
  PassSizes reserved_;
  // The graphs use the reserved memory. A key is the arguments of Run.
  std::map<std::tuple<int, int, int32_t>, Graph> graphs_;

  // Of the pass under way.
  PassLayout layout_;
  Stages stages_;
  bool replays_ = false;
  std::byte* head_outputs_ = nullptr;  // Where a small head writes.
};

}  // namespace reckv::cuda
