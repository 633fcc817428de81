// The HSTU ranker: scores candidates against a user's history, with or without a KvCache.
#pragma once

#include <chrono>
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
  std::vector<int64_t> context = {};  // One id for each context table of the model.
  std::vector<int64_t> items = {};    // Oldest first.
  std::vector<int64_t> actions = {};  // One for each item; empty if the model has no action table.
  std::vector<int64_t> candidates = {};  // Up to 4,194,304. May be empty, to warm the cache.

  // Unix seconds, one for each item. A model that uses time needs them, one with sort_by_time may
  // be given them, and others ignore them. The first two refuse a finer unit, and a history that is
  // not oldest first. Ties, slightly late events and a few strays are accepted.
  std::vector<int64_t> timestamps = {};
  std::optional<int64_t> time = {};  // The request's own; by default the last timestamp.

  // These three are for a retrieval model.
  int64_t retrieve = 0;  // Ranks the whole catalogue in place of `candidates`, and keeps so many.
  bool exclude_seen = false;  // With `retrieve`: leaves out the history's items.
  bool user_vector = false;   // Fills in Answer::user_vector.

  RankingOptions ranking = {};
};

struct RankedItem {
  int64_t item = 0;
  double score = 0;  // After the penalties.

  bool operator==(const RankedItem&) const = default;
};

// Where a request's time went, from its arrival at an Engine to its end.
struct Timings {
  std::chrono::nanoseconds total() const { return queue + loads + compute; }

  std::chrono::nanoseconds queue = {};    // Waiting behind other requests, or paused for them.
  std::chrono::nanoseconds loads = {};    // Waiting for blocks, or for rows of large tables.
  std::chrono::nanoseconds compute = {};  // Hashing, the whole of its batch's pass, and ranking.
  uint64_t batch_size = 0;                // The requests in that batch, or 0 if it reached none.
};

struct Answer {
  std::vector<float> logits = {};  // [candidates][Model::num_outputs()]
  TokenCounts tokens = {};
  std::vector<RankedItem> ranked = {};  // Best first; ties in the request's order, and NaN last.
  std::vector<float> user_vector = {};  // Its product with an item's vector is that item's logit.
  Timings timings = {};                 // Only an Engine fills these in.
};

// What a caller must know of a model to build its requests and read its answers.
struct ModelDescription {
  bool retrieves = false;                   // It is a retrieval model, and not a ranking one.
  std::vector<std::string> context_tables;  // Request::context has an id of each.
  bool takes_actions = false;
  bool uses_time = false;
  int max_seq_len = 0;  // The most history tokens: the context, and each item and action.
  int hidden_size = 0;  // The length of Answer::user_vector.
  int num_outputs = 0;  // The logits of each candidate.
};

class ModelCore;

// Any number of threads may share a model.
class Model {
 public:
  // Opens a folder that holds config.json and model.safetensors. The weights file stays open:
  // replace it by renaming. If it is overwritten, the model caches nothing from the new bytes, and
  // its forward passes and Prefetch fail with kUnavailable until it is loaded again.
  // Options that only a cache uses are neither read nor checked.
  static Result<Model> Load(const std::filesystem::path& folder, const Options& options = {},
                            const RankingOptions& ranking_defaults = {});

  Model(Model&&) noexcept = default;
  Model& operator=(Model&&) noexcept = default;

  // For KvCache::Open. Its version names the trunk, so models that differ only in their tables or
  // heads have one layout, and share every block whose rows they share. It does not tell models
  // apart. The first call reads the tables; if that fails, so do all requests.
  const KvLayout& kv_layout() const;
  const ModelDescription& description() const;
  int num_outputs() const { return description().num_outputs; }
  // Where the model runs: "cpu", or "cuda:" and the ordinals.
  const std::string& device() const;
  // The arithmetic that Options::cpu_math came to: "fp32" or "int16", or "none" on a GPU.
  std::string_view cpu_math() const;

  // Fails with kUnavailable once the weights file has been overwritten, or is gone from its file
  // server while the model still reads rows from it. It computes nothing.
  Status CheckHealth() const;
  // Covers every call on this model, with any cache or none, and through any engine.
  ModelStats Stats() const;

  // The most memory that `request` holds from its submission until its answer is dropped, itself
  // and the answer included. It leaves out the workspaces that a batch shares. It takes constant
  // time, and the request need not be valid.
  uint64_t PeakBytes(const Request& request) const;

  // Both give one answer for each request, or refuse the whole batch if one request is invalid.
  // Whatever goes wrong in the cache costs only time: the tokens concerned are recomputed.
  // Identical histories in a batch are computed once, unless their users' blocks are private.
  Result<std::vector<Answer>> forward_with_kvcache(std::span<const Request> batch,
                                                   KvCache& cache) const;
  Result<std::vector<Answer>> forward_nokvcache(std::span<const Request> batch) const;

  // KvCache::Prefetch for the request's history. Call it when retrieval starts, so that ranking
  // finds the blocks in memory. Fails only if the request is invalid or the weights were
  // overwritten.
  Status Prefetch(const Request& request, KvCache& cache) const;

 private:
  friend class ModelCore;
  explicit Model(std::shared_ptr<ModelCore> core) : core_(std::move(core)) {}

  std::shared_ptr<ModelCore> core_;
};

}  // namespace reckv
