// Where everything of one pass lies in device memory. This is host arithmetic only.
//
// The candidates' rows come first, then the histories', then padding up to a bucket, and then any
// restored rows. So all layers but the last depend on one count of rows, and the last on another.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "hstu/backend/backend.h"
#include "hstu/backend/cuda/attention/schedule.h"
#include "hstu/backend/cuda/device_model.h"

namespace reckv::cuda {

// Rounds up by at most an eighth, or to a multiple of 32.
int32_t BucketRows(int32_t rows);

// Each count is a bucket, so `candidates` takes in some of the rows that follow them.
struct RowCounts {
  int32_t all = 0;
  int32_t candidates = 0;
  int32_t restored = 0;
};

// What the host tells the kernels. It travels in one copy, and the first two never move.
struct PassInputs {
  PassView* view;
  RowSource* sources;
  AttentionTile* tiles[kSchedules];
  int32_t* page_table;
  int64_t* key_times;
  std::byte* gathered_rows;  // From the tables that stay on the host, or from the caller.
  size_t bytes;
};

struct Activations {
  float* x;  // The residual stream stays in float.
  std::byte* normed;
  std::byte* uvqk;
  std::byte* gated;
  float* own_weights;
  float* divisors;  // See GateArgs.
  float* head[2];   // A large head's layers read one and write the other.
  std::byte* partials;
  size_t bytes;
};

// The lengths of a pass's arrays: those that it needs, or those that are reserved for any pass.
struct PassSizes {
  // Enough for passes of `rows`, and as many restored ones if `restores`, whose histories have up
  // to kHistoryTokensPerRow times that many tokens.
  static PassSizes Reserved(const DeviceModel& model, int32_t rows, bool restores);
  static constexpr size_t kHistoryTokensPerRow = 32;

  // With a null `base`, only the `bytes` of the result mean anything.
  PassInputs PlaceInputs(std::byte* base) const;
  Activations PlaceActivations(const DeviceModel& model, std::byte* base) const;
  bool HoldsActivationsOf(const PassSizes& pass) const;

  RowCounts rows;
  size_t partials = 0;
  size_t tiles[kSchedules] = {};
  size_t pages = 0;
  size_t key_times = 0;
  size_t gathered_bytes = 0;
};

class PassLayout {
 public:
  explicit PassLayout(const DeviceModel& model);

  // `plan` must outlive the call to Write that follows.
  const PassSizes& Plan(const PassPlan& plan);

  // Fills `host`, which is to be copied to `device`.
  void Write(const PagePool& pool, WeightsFile::Reader& reader, const PassInputs& host,
             const PassInputs& device) const;

 private:
  // The room that the embedding of `input` takes in gathered_rows.
  size_t GatheredBytes(const RowInput& input) const;
  PassView ViewOf(const PagePool& pool, const PassInputs& device) const;

  const DeviceModel& model_;
  const PassPlan* plan_ = nullptr;
  PassSizes sizes_;
  std::vector<RowRun> runs_;  // The plan's, in its order, but with the rows that they have here.
  AttentionSchedule schedules_[kSchedules];
};

}  // namespace reckv::cuda
