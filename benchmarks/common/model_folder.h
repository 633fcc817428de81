// What the benchmark must know of a model to make requests for it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <utility>

#include "base/status.h"
#include "hstu/weights/files/model_files.h"
#include "reckv/hstu.h"

namespace reckv::bench {

// Opens --model-dir.
inline Result<Weights> LoadModelFolder(const std::filesystem::path& folder) {
  RECKV_ASSIGN_OR_RETURN(Weights weights, LoadWeights(folder));
  if (weights.config.kind != ModelKind::kStack) return weights;
  return InvalidArgument(
      "%s is a stack, which takes vectors, and flexkv_bench makes only ids; time it through the "
      "C++ or Python API",
      folder.native());
}

// For a model that uses time: an event a minute, and the request a minute after the last.
inline void InventTimes(const ModelConfig& config, int64_t first_event, Request& request) {
  if (!config.uses_time()) return;
  int64_t seconds = 1'700'000'000 + 60 * first_event;
  request.timestamps.resize(request.items.size());
  for (int64_t& time : request.timestamps) time = std::exchange(seconds, seconds + 60);
  request.time = seconds;
}

// How many of so many cached tokens a hit leaves unread, because they are beyond the window.
inline int64_t UnreadTokens(const ModelConfig& config, int64_t cached_tokens, int page_size) {
  return int64_t{config.FirstKey(static_cast<int32_t>(cached_tokens))} / page_size * page_size;
}

}  // namespace reckv::bench
