// From requests to the rows of a pass.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "hstu/backend/backend.h"
#include "hstu/input/history_group.h"
#include "hstu/run/compute_meter.h"
#include "hstu/weights/weights.h"

namespace reckv {

// A batch that needs more workspace than this runs as several passes. Only SliceWorks cuts
// a history.
inline constexpr uint64_t kMaxPassBytes = uint64_t{512} << 20;

// What a pass does for one request: it computes some of the history, and some of the candidates.
// The rest of the history is in its pages, or is computed by an earlier work of this pass.
struct RequestWork {
  size_t candidates() const {
    return std::min(request->candidates - first_candidate, most_candidates);
  }
  // The part of a range of `compute` that this work computes.
  TokenRange Clip(TokenRange range) const {
    return {std::clamp(range.begin, slice.begin, slice.end),
            std::clamp(range.end, slice.begin, slice.end)};
  }
  bool restores() const { return slice.begin == 0; }

  PreparedRequest* request;
  std::span<const TokenRange> compute;
  std::span<const int32_t> pages;  // They hold the whole history.
  size_t first_candidate = 0;
  size_t most_candidates = SIZE_MAX;
  // A history's first work, and each slice of that, has the InputPlan::slots of `pages`.
  std::span<const int32_t> input_slots = {};
  TokenRange slice = {0, INT32_MAX};
  bool starts_pass = false;
};

// Cuts a batch into passes, by about the workspace that each takes on any device.
class PassBudget {
 public:
  explicit PassBudget(const ModelConfig& config, uint64_t max_bytes = kMaxPassBytes);

  uint64_t max_bytes() const { return max_bytes_; }
  uint64_t Bytes(uint64_t history_rows, uint64_t candidates) const {
    return history_rows * row_bytes_ + candidates * candidate_bytes_;
  }
  // Gives the most that a batch of so many `rows`, in histories of at most `history_rows`, takes at
  // once. That counts the scratch pages of an uncached pass.
  uint64_t PeakBytes(uint64_t rows, uint64_t history_rows) const {
    return std::min(rows, std::max(max_bytes_ / row_bytes_, history_rows)) * row_bytes_;
  }

  // Appends a work for each piece of each member's candidates. The first also has `compute`.
  void AppendWorks(const HistoryGroup& group, std::span<const TokenRange> compute,
                   std::span<const int32_t> pages, std::vector<RequestWork>& works) const;
  // Gives the number of works that the next pass takes from the front: at least one.
  size_t WorksInNextPass(std::span<const RequestWork> works) const;

 private:
  uint64_t max_bytes_;
  uint64_t row_bytes_;
  uint64_t candidate_bytes_;
};

// Cuts `works` into passes that take about `seconds` each: their candidates anywhere, and their
// histories between pages. Every pass has some rows, however dear those are.
std::vector<RequestWork> SliceWorks(std::span<const RequestWork> works, const PassCosts& costs,
                                    double seconds, int32_t page_size);

// The plan has no rows if there is nothing to compute, and is then not for a Pass.
PassPlan MakePassPlan(const Weights& weights, std::span<const RequestWork> works);

// Adds a step's layer inputs to `plan`, and the pages of the works in `restored` to restore.
void PlanInputs(const Weights& weights, OffloadCodec codec, const InputPlan& inputs,
                std::span<const RequestWork> restored, PassPlan& plan);

}  // namespace reckv
