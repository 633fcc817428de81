// From requests to the rows of a pass.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "hstu/backend/backend.h"
#include "hstu/input/history_group.h"
#include "hstu/weights/weights.h"
#include "reckv/hstu.h"

namespace reckv {

// A batch that needs more workspace than this runs as several passes. A history is never cut.
inline constexpr uint64_t kMaxPassBytes = uint64_t{512} << 20;

// What a pass does for one request: it computes some of the history, and some of the candidates.
// The rest of the history is in its pages, or is computed by an earlier work of this pass.
struct RequestWork {
  std::span<const int64_t> candidates() const {
    const auto rest = std::span(request->candidates).subspan(first_candidate);
    return rest.first(std::min(rest.size(), most_candidates));
  }

  const Request* request;
  std::span<const TokenRange> compute;
  std::span<const int32_t> pages;  // Of the whole history.
  Answer* answer;
  size_t first_candidate = 0;
  size_t most_candidates = SIZE_MAX;
  std::span<const int32_t> input_slots =
      {};  // InputPlan::slots for `pages`, in a history's first work.
  const RequestVectors* vectors = nullptr;
};

// A step's layer inputs, through all its passes and replans.
struct InputsWork {
  OffloadCodec codec;
  const InputPlan* plan;
  std::span<const RequestWork> restore;  // The works whose pages this pass restores.
  int restored_layers = 0;               // Those before this already hold K and V.
};

// Appends a work for each piece of each member's candidates. The first also has `compute`.
void AppendWorks(const ModelConfig& config, const HistoryGroup& group,
                 std::span<const TokenRange> compute, std::span<const int32_t> pages,
                 uint64_t max_pass_bytes, std::vector<RequestWork>& works);

// The plan has no rows if there is nothing to compute or restore, and is then not for a Pass.
PassPlan MakePassPlan(const Weights& weights, std::span<const RequestWork> batch,
                      const InputsWork* inputs = nullptr);

// About the workspace that a row takes, on any device.
uint64_t RowBytes(const ModelConfig& config);

// About the workspace that these works take in one pass.
uint64_t PassBytes(const ModelConfig& config, std::span<const RequestWork> works);

// How many works from the front of `batch` the next pass takes: at least one.
size_t WorksInNextPass(const ModelConfig& config, std::span<const RequestWork> batch,
                       uint64_t max_pass_bytes);

}  // namespace reckv
