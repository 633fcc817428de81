// From requests to the rows of a pass.
#pragma once

#include <cstdint>
#include <span>

#include "hstu/backend.h"
#include "hstu/weights.h"
#include "reckv/hstu.h"

namespace reckv {

// A batch that needs more workspace than this runs as several passes. One request is never cut.
inline constexpr uint64_t kMaxPassBytes = uint64_t{512} << 20;

// What a pass does for one request: it computes some of the history, and all the candidates.
struct RequestWork {
  const Request* request;
  std::span<const TokenRange> compute;
  std::span<const int32_t> pages;  // Of the whole history.
  Answer* answer;
};

// The plan has no rows if there is nothing to compute, and is then not for a Pass.
PassPlan MakePassPlan(const Weights& weights, std::span<const RequestWork> batch);

// About the workspace that a row takes, on any device.
uint64_t RowBytes(const ModelConfig& config);

// How many requests from the front of `batch` the next pass takes: at least one.
size_t RequestsInNextPass(const ModelConfig& config, std::span<const RequestWork> batch,
                          uint64_t max_pass_bytes);

}  // namespace reckv
