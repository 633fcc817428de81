// The keys of config.json; docs/model.md explains them.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "reckv/types.h"

namespace reckv {

enum class Activation : uint8_t { kRelu, kGelu };

enum class ModelKind : uint8_t {
  kRanking,    // Candidates go through the layers, and then a head.
  kRetrieval,  // The last token's state is multiplied with every item's vector.
  kStack,      // The layers alone: vectors in, states out.
};

// What a retrieval model does with an item that its table does not list.
enum class UnknownItems : uint8_t {
  kZero,    // The item's vector is zero.
  kDrop,    // Its event leaves the history, and as a candidate it is refused.
  kRefuse,  // The request is refused.
};

// The bucket of a span of time: how many of the ascending `bounds` it has reached.
inline int32_t BucketOf(std::span<const int64_t> bounds, int64_t seconds) {
  return static_cast<int32_t>(std::ranges::upper_bound(bounds, seconds) - bounds.begin());
}

// How the layers differ from NVIDIA's, which the defaults describe.
struct LayerForm {
  bool silu_only_on_u = false;
  float attention_scale = 0;  // 0 is 1 / √head_dim.
  int value_dim = 0;          // Of each head's V, before its padding. 0 is head_dim.
  bool group_norm = false;    // The output norm takes each head alone.
  bool concat_output = false;
  int window = 0;  // A token sees so many before it. 0 is all.
  std::vector<int64_t> time_buckets;
  bool next_time = false;  // A row asks at the time of the event after it.
};

struct ModelConfig {
  DType dtype = DType::kBf16;  // Of K and V.
  int hidden_size = 0;
  int num_layers = 0;
  int num_heads = 0;
  int head_dim = 0;
  float layernorm_epsilon = 0;
  bool residual = true;
  float scaling_seqlen = 0;
  int max_seq_len = 0;
  int position_buckets = 0;
  std::vector<int> head_sizes;
  Activation head_activation = Activation::kRelu;
  std::string item_table;
  std::optional<std::string> action_table;
  std::vector<std::string> context_tables;
  std::vector<double> action_values;

  // Format 1 has none of the rest.
  int format = 1;
  ModelKind kind = ModelKind::kRanking;
  LayerForm form = {};
  float embedding_scale = 0;  // 0 is √hidden_size with positions, and 1 without.
  bool positions_from_end = false;
  std::vector<int64_t> age_buckets = {};
  bool truncate_history = false;
  bool normalize_state = true;
  UnknownItems unknown_items = UnknownItems::kZero;
  bool sort_by_time = false;

  int attention_width() const { return num_heads * head_dim; }
  int value_dim() const { return form.value_dim > 0 ? form.value_dim : head_dim; }
  int projected_width() const { return attention_width() * (form.concat_output ? 3 : 1); }
  float attention_scale() const {
    return form.attention_scale > 0 ? form.attention_scale
                                    : 1 / std::sqrt(static_cast<float>(head_dim));
  }
  float attention_divisor() const {
    return form.attention_scale > 0 ? 1 / form.attention_scale
                                    : std::sqrt(static_cast<float>(head_dim));
  }
  // What multiplies attention's sums, given a request's own scaling_seqlen or 0.
  float attention_factor(float own) const { return 1 / (own > 0 ? own : scaling_seqlen); }
  float input_scale() const {
    if (embedding_scale > 0) return embedding_scale;
    return position_buckets > 0 ? std::sqrt(static_cast<float>(hidden_size)) : 1;
  }
  bool uses_time() const { return !form.time_buckets.empty() || !age_buckets.empty(); }
  int tokens_per_event() const { return action_table ? 2 : 1; }
  int64_t Tokens(int64_t events) const {
    return std::ssize(context_tables) + events * tokens_per_event();
  }
  // Those that the cache sees. A retrieval model's last item is computed in every request.
  int64_t CacheableTokens(int64_t events) const {
    return Tokens(kind == ModelKind::kRetrieval && events > 0 ? events - 1 : events);
  }
  int64_t max_events() const { return (max_seq_len - Tokens(0)) / tokens_per_event(); }
  bool survives_appends() const { return !positions_from_end && age_buckets.empty(); }
  // The first key that a row at `position` sees.
  int32_t FirstKey(int32_t position) const {
    return form.window > 0 ? std::max(position - form.window, 0) : 0;
  }

  // What a pass gives for each candidate: the head's outputs, or without a head its state.
  int pass_outputs() const { return head_sizes.empty() ? hidden_size : head_sizes.back(); }
  int widest_head_row() const {
    return std::max(hidden_size, head_sizes.empty() ? 0 : std::ranges::max(head_sizes));
  }

  // The names of the tables, in the order of Weights::embeddings.
  std::vector<std::string> tables() const {
    if (kind == ModelKind::kStack) return {};
    std::vector<std::string> names = context_tables;
    names.push_back(item_table);
    if (action_table) names.push_back(*action_table);
    return names;
  }
};

}  // namespace reckv
