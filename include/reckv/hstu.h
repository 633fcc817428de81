// The HSTU ranker: scores candidates against a user's history, with or without a KvCache.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "reckv/kv_cache.h"
#include "reckv/options.h"
#include "reckv/stats.h"
#include "reckv/status.h"

namespace reckv {

// How logits become Answer::ranked, in the order of the fields. A field that a request leaves unset
// takes the model's default, and failing that the neutral value, which is in brackets.
struct RankingOptions {
  // The output whose logit is the score [0].
  std::optional<int64_t> task;
  // For an item in the history: a positive score is divided by this, and any other multiplied [1].
  std::optional<double> repetition_penalty;
  // For such an item, this is then subtracted [0].
  std::optional<double> presence_penalty;
  // p = softmax(score / temperature) over all candidates; 0 keeps only the best [1].
  std::optional<double> temperature;
  // Keeps the best k; 0 keeps all [0].
  std::optional<int64_t> top_k;
  // Keeps the shortest head, of at least one item, whose p sums to at least this [1].
  std::optional<double> top_p;
  // Drops items whose p is under this share of the best one's [0].
  std::optional<double> min_p;

  // Sets the field called `name` from a number's text, if that is in range.
  Status Set(std::string_view name, std::string_view text);
};

struct Request {
  UserId user = 0;
  std::vector<int64_t> context;     // One id for each context table of the model.
  std::vector<int64_t> items;       // Oldest first.
  std::vector<int64_t> actions;     // One for each item; empty if the model has no action table.
  std::vector<int64_t> candidates;  // May be empty, to warm the cache.
  RankingOptions ranking;
};

struct RankedItem {
  int64_t item = 0;
  double score = 0;  // After the penalties.

  bool operator==(const RankedItem&) const = default;
};

struct Answer {
  std::vector<float> logits;  // [candidates][Model::num_outputs()]
  TokenCounts tokens;
  std::vector<RankedItem> ranked;  // Best first; ties in the request's order, and NaN last.
};

class Ranker;

// Any number of threads may share a model.
class Model {
 public:
  // Opens a folder that holds config.json and model.safetensors. The weights file stays mapped:
  // replace it by renaming, never by writing into it.
  static Result<Model> Load(const std::filesystem::path& folder, const Options& options = {},
                            const RankingOptions& ranking_defaults = {});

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
  // `cache` may be null.
  Result<std::vector<Answer>> Forward(std::span<const Request> batch, KvCache* cache) const;

  std::shared_ptr<Ranker> ranker_;
  RankingOptions ranking_defaults_;
};

}  // namespace reckv
