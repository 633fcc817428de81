// The HSTU ranker: scores candidates against a user's history, with or without a KvCache.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "reckv/kv_cache.h"
#include "reckv/options.h"
#include "reckv/stats.h"
#include "reckv/status.h"

namespace reckv {

struct Request {
  UserId user = 0;
  std::vector<int64_t> context;     // One id for each context table of the model.
  std::vector<int64_t> items;       // Oldest first.
  std::vector<int64_t> actions;     // One for each item; empty if the model has no action table.
  std::vector<int64_t> candidates;  // May be empty, to warm the cache.
};

struct Answer {
  std::vector<float> logits;  // [candidates][Model::num_outputs()]
  TokenCounts tokens;
};

class Ranker;

// Any number of threads may share a model.
class Model {
 public:
  // Opens a folder that holds config.json and model.safetensors. The weights file stays mapped:
  // replace it by renaming, never by writing into it.
  static Result<Model> Load(const std::filesystem::path& folder, const Options& options = {});

  Model(Model&&) noexcept = default;
  Model& operator=(Model&&) noexcept = default;

  // For KvCache::Open. Without Options::model_version, the first call hashes the weights.
  const KvLayout& kv_layout() const;
  int num_outputs() const;
  // Where the model runs: "cpu", or "cuda:" and the ordinals.
  const std::string& device() const;

  // Both give one answer for each request, or refuse the whole batch if one request is invalid.
  // Whatever goes wrong in the cache costs only time: the tokens concerned are recomputed.
  Result<std::vector<Answer>> forward_with_kvcache(std::span<const Request> batch,
                                                   KvCache& cache) const;
  Result<std::vector<Answer>> forward_nokvcache(std::span<const Request> batch) const;

  // KvCache::Prefetch for the request's history. Call it when retrieval starts, so that ranking
  // finds the blocks in memory. Fails only if the request is invalid.
  Status Prefetch(const Request& request, KvCache& cache) const;

 private:
  friend class Ranker;
  explicit Model(std::shared_ptr<Ranker> ranker) : ranker_(std::move(ranker)) {}
  std::shared_ptr<Ranker> ranker_;
};

}  // namespace reckv
