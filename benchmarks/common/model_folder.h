// What the benchmark must know of a model to make requests for it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <utility>

#include "base/status.h"
#include "hstu/model.h"
#include "hstu/weights/files/model_files.h"
#include "hstu/weights/random_weights.h"

namespace reckv::bench {

// Opens --model-dir. Without one it gives the default model, which has no tensors until it is run.
inline Result<Weights> OpenWeights(const std::filesystem::path& folder) {
  if (folder.empty()) {
    return Weights{.config = DefaultModelConfig(),
                   .id_tables = RandomIdTables(DefaultModelConfig())};
  }
  RECKV_ASSIGN_OR_RETURN(Weights weights, LoadWeights(folder));
  if (weights.config.kind != ModelKind::kStack) return weights;
  return InvalidArgument(
      "%s is a stack, which takes vectors, and flexkv_bench makes only ids; time it through the "
      "C++ or Python API",
      folder.native());
}

// A model, with the settings and id tables from which its requests are made.
struct BenchModel : Model {
  // Weights that have no tensors get random ones from `seed`.
  static Result<BenchModel> Open(Weights weights, const Options& options, uint64_t seed) {
    if (weights.layers.empty()) {
      RECKV_ASSIGN_OR_RETURN(weights, RandomWeights(weights.config, seed));
    }
    Weights shape = {
        .config = weights.config, .id_tables = weights.id_tables, .storage = weights.storage};
    RECKV_ASSIGN_OR_RETURN(Model model, MakeModel(std::move(weights), options));
    return BenchModel{std::move(model), std::move(shape)};
  }

  Weights shape;  // It has no tensors.
};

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
