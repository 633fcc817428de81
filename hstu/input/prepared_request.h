// A request as the layers and the cache see it. It is checked, capped and hashed once, by
// PrepareIds or PrepareVectors, and everything after that trusts it.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <variant>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "reckv/hstu.h"

namespace reckv {

class FormerKeys;

inline constexpr size_t kMaxCandidates = size_t{1} << 22;  // The limit for one request.

struct IdToken {
  bool operator==(const IdToken&) const = default;
  template <typename Hash>
  friend Hash AbslHashValue(Hash hash, const IdToken& token) {
    return Hash::combine(std::move(hash), token.table, token.id);
  }

  int32_t table;  // The index into Weights::embeddings.
  int64_t id;
};

// The history's tokens are its context, and then each item followed by its action.
struct IdInputs {
  int32_t item_table() const { return static_cast<int32_t>(context.size()); }
  IdToken CandidateToken(size_t index) const { return {item_table(), candidates[index]}; }
  IdToken HistoryToken(int32_t position) const {
    if (position < item_table()) return {position, context[position]};
    const int32_t index = position - item_table();
    if (actions.empty()) return {item_table(), items[index]};
    if (index % 2 == 0) return {item_table(), items[index / 2]};
    return {item_table() + 1, actions[index / 2]};
  }

  std::span<const int64_t> context;
  std::span<const int64_t> items;
  std::span<const int64_t> actions;  // This is empty if the model has no action table.
  std::span<const int64_t> candidates;
};

struct VectorInputs {
  Vectors history;
  Vectors candidates;
  float scaling_seqlen = 0;  // 0 is the model's.
  bool on_gpu = false;
  float* gpu_states = nullptr;  // If this is set, the GPU writes the candidates' states there.
};

// The embeddings that GatherRows has read from the weights file, each in its table's dtype.
struct GatheredRows {
  absl::flat_hash_map<IdToken, const std::byte*> rows;  // They point into `buffers`.
  std::vector<std::unique_ptr<std::byte[]>> buffers;
};

// It borrows from the caller's request, which must outlive it.
struct PreparedRequest {
  UserId user = 0;
  std::variant<IdInputs, VectorInputs> inputs = {};
  int32_t history_tokens = 0;
  size_t candidates = 0;
  // A pass gives outputs only for candidates, so a last token whose state is wanted goes in as one.
  bool last_token_is_candidate = false;
  // The time of each event, and of the request. They are unset if the model uses no time.
  std::span<const int64_t> timestamps = {};
  int64_t now = 0;
  // The cache's name for each history token, if the request is for a cache. Everything that a
  // token's K and V depend on is in its name or in an earlier one.
  std::vector<uint64_t> cache_tokens = {};
  HistoryKeys* block_keys = nullptr;        // A caller that asks the cache twice keeps them here.
  const FormerKeys* former_keys = nullptr;  // It is null if no earlier release's block will do.

  // These six are for a request of ids.
  const Request* given = nullptr;
  RankingOptions ranking = {};                // Every field is set.
  std::unique_ptr<Request> kept_events = {};  // It replaces the given history, if that was capped.
  size_t unknown_events = 0;                  // The events that were dropped for their items.
  size_t dropped_events = 0;                  // The old events that were dropped to fit the cap.
  GatheredRows gathered = {};

  // The runner fills in `outputs` and `sources`.
  bool outputs_wanted = true;  // This is false if VectorInputs::gpu_states is all that is read.
  std::vector<float> outputs = {};  // [candidates][ModelConfig::pass_outputs]
  TokenCounts sources = {};
};

}  // namespace reckv
