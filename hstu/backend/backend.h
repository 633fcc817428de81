// The seam between the forward pass, which is written once, and the kernels of each device.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "base/status.h"
#include "hstu/backend/preemption.h"
#include "reckv/options.h"
#include "reckv/status.h"
#include "reckv/types.h"

namespace reckv {

// What one row of the pass starts from.
struct RowInput {
  int64_t table_row;     // -1 if there is a `vector`, or for an unlisted id, which starts at zero.
  int32_t table;         // Index into Weights::embeddings.
  int32_t position_row;  // Row of Weights::positions, if the model has them.
  int32_t age_row = 0;   // Row of Weights::ages, if the model has them.
  int32_t own_bucket = 0;  // Under time biases, the bucket of the time since the row's own event.
  int64_t query_time = 0;  // Under time biases, the time at which the row attends.
  // The embedding itself: a row that was gathered from the file, or the vector of a stack's caller.
  const std::byte* vector = nullptr;
  DType vector_dtype = DType::kFp32;
  bool vector_on_gpu = false;
  float scaling_seqlen = 0;    // 0 is the model's.
  float* gpu_state = nullptr;  // Where a candidate's state goes, besides to ReadOutputs.
};

// Neighbouring rows of one history: a range of it, or its candidates.
//
// History row first_row + i is the token at first_position + i. Its K and V go to that position's
// page, and it attends to positions up to its own. For candidates, first_position is the length of
// the history; each attends to all of it, then to its own K and V, which go to no page.
struct RowRun {
  int32_t first_row;
  int32_t rows;
  int32_t first_position;
  int32_t first_page;  // The request's pages start at PassPlan::pages[first_page].
  bool candidates;
  int32_t first_time = 0;  // Its history's tokens' times start at PassPlan::key_times[first_time].
};

// A pass's part in an inputs codec. InputPlan explains it.
struct StoredInputs {
  // Where, within a layer of `slots`, the input at `position` of a history goes; -1 for nowhere.
  int64_t SlotOffset(int32_t first_page, int32_t position) const {
    const int64_t slot =
        slot_of_page.empty() ? -1 : slot_of_page[first_page + position / slots.page_size];
    if (slot < 0) return -1;
    return (slot * slots.page_size + position % slots.page_size) * static_cast<int64_t>(row_bytes);
  }

  OffloadCodec codec = OffloadCodec::kNone;
  size_t row_bytes = 0;
  PagePool slots;
  // For each of PassPlan::pages, its slot, or a negative number. Empty if the pass stores nothing.
  std::vector<int32_t> slot_of_page;
  // Whole pages to restore, and a row for each of their tokens.
  std::vector<int32_t> restored_pages;
  std::vector<RowInput> restored_rows;
};

// The tokens that one pass computes. Every history row comes before every candidate row, so the
// last layer, which needs only K and V of the history, finishes one contiguous span.
struct PassPlan {
  std::vector<RowInput> inputs;  // One for each row. Empty only if there are pages to restore.
  int32_t history_rows = 0;
  std::vector<RowRun> runs;  // In row order, none empty.
  std::vector<int32_t> pages;
  std::vector<int64_t> key_times;  // Empty unless the model has time biases.
  StoredInputs stored;

  int32_t rows() const { return static_cast<int32_t>(inputs.size()); }
  int32_t restored_rows() const { return static_cast<int32_t>(stored.restored_rows.size()); }
  int32_t candidate_rows() const { return rows() - history_rows; }
};

// The workspace and stream of one forward pass at a time, used by one thread. The stages may run on
// after they return. Destroying a pass waits for them, and hands its workspace back to the backend.
class Pass {
 public:
  virtual ~Pass() = default;

  // Where the stages run. It stays valid as long as the backend.
  virtual Stream stream() = 0;

  // Private pages for passes without a cache. With `layers` 1 the layer stride is 0, and the
  // model's layers take turns in them.
  virtual Result<PagePool> ScratchPool(int32_t pages, int32_t page_size, int layers) = 0;

  // Makes room for `plan`, which must outlive its stages. A replan calls this again.
  virtual Status Prepare(const PassPlan& plan, const PagePool& pool) = 0;

  // Runs the segments from `first` to before `end`; see RunStages. Only Prepare, segment 0 and the
  // restoring of layer 0 read the weights file, through ReadWeights, so a pass never computes with
  // changed bytes.
  virtual Status RunSegments(int first, int end) = 0;
  // Turns the restored pages' inputs into K and V, after segment `layer` and before the next. Only
  // for a plan that has some.
  virtual Status Restore(int layer) = 0;
  // Waits for the stages that were queued before the previous call to this. Between segments, it
  // keeps the device busy with no more than two, so the pass can still yield.
  virtual Status Throttle() { return {}; }
  // A device whose stages run on the caller's time then yields within them. It borrows
  // `preemption`.
  virtual void YieldTo(Preemption& /*preemption*/) {}

  // Waits for the stages and delivers [candidate rows][ModelConfig::pass_outputs], unless `outputs`
  // is empty. They are logits if the model has a head, and hidden states otherwise.
  virtual Status ReadOutputs(std::span<float> outputs) = 0;
};

// Segment i is the work between the wait for layer i - 1 and the wait for layer i, so a model has
// one more than it has layers. Its stages are:
//   Embed       The rows' first x.
//   Project(l)  Input norm and the uvqk linear. Writes the history rows' K and V and any
//               inputs, and reads no page.
//   Mix(l)      Attention over the pages, output norm, gate, projection and residual.
//   Head        The outputs.
template <typename Stages>
Status RunStages(Stages& stages, int first, int end, int layers) {
  for (int segment = first; segment < end; ++segment) {
    RECKV_RETURN_IF_ERROR(segment == 0 ? stages.Embed() : stages.Mix(segment - 1));
    RECKV_RETURN_IF_ERROR(segment == layers ? stages.Head() : stages.Project(segment));
  }
  return {};
}

// A model's weights on one device. Any thread may start a pass.
class Backend {
 public:
  virtual ~Backend() = default;
  virtual Result<std::unique_ptr<Pass>> StartPass() = 0;

  // Whether the device has its own copy of Weights::embeddings[table].
  virtual bool HoldsTable(int32_t /*table*/) const { return false; }

  // For matrices in this device's memory. Waits for the work that `stream` has been given, which
  // makes them, and gives a hash of each row of each. The CPU has no memory of its own.
  virtual Result<std::vector<uint64_t>> HashRows(std::span<const Vectors> /*matrices*/,
                                                 Stream /*stream*/) {
    return std::vector<uint64_t>();
  }
};

using Backends = std::vector<std::unique_ptr<Backend>>;  // One for each device.

}  // namespace reckv
