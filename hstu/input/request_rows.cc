#include "hstu/input/request_rows.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "base/hash.h"

namespace reckv {
namespace {

// Context counts as part of the first event.
size_t EventAt(const ModelConfig& config, int32_t position) {
  return std::max<int64_t>(position - config.Tokens(0), 0) / config.tokens_per_event();
}

int64_t EventTime(const PreparedRequest& request, size_t event) {
  return event < request.timestamps.size() ? request.timestamps[event] : request.now;
}

// Gives the row at `position`, without its id or vector.
RowInput PlacedRow(const ModelConfig& config, const PreparedRequest& request, int32_t position) {
  const int32_t distance = config.positions_from_end ? request.history_tokens - position : position;
  RowInput row = {.table_row = IdTable::kUnlisted,
                  .table = 0,
                  .position_row = std::min(distance, std::max(config.position_buckets - 1, 0))};
  if (!config.uses_time()) return row;
  const size_t event = EventAt(config, position);
  const int64_t own = EventTime(request, event);
  row.age_row = BucketOf(config.age_buckets, std::max<int64_t>(request.now - own, 0));
  if (config.form.time_buckets.empty()) return row;
  row.query_time = config.form.next_time ? EventTime(request, event + 1) : own;
  row.own_bucket = BucketOf(config.form.time_buckets, std::abs(row.query_time - own));
  return row;
}

void SetToken(const Weights& weights, const GatheredRows& gathered, IdToken token, RowInput& row) {
  if (!gathered.rows.empty() && weights.embeddings[token.table].only_in_file()) {
    if (const auto found = gathered.rows.find(token); found != gathered.rows.end()) {
      row.vector = found->second;
      row.vector_dtype = weights.embeddings[token.table].dtype;
      return;
    }
  }
  row.table = token.table;
  row.table_row = weights.id_tables[token.table].RowOfId(token.id);
}

void SetVector(const VectorInputs& inputs, const std::byte* vector, DType dtype, RowInput& row) {
  row.vector = vector;
  row.vector_dtype = dtype;
  row.vector_on_gpu = inputs.on_gpu;
  row.scaling_seqlen = inputs.scaling_seqlen;
}

}  // namespace

RowInput HistoryRow(const Weights& weights, const PreparedRequest& request, int32_t position) {
  RowInput row = PlacedRow(weights.config, request, position);
  if (const auto* const ids = std::get_if<IdInputs>(&request.inputs)) {
    SetToken(weights, request.gathered, ids->HistoryToken(position), row);
    return row;
  }
  const auto& inputs = std::get<VectorInputs>(request.inputs);
  SetVector(inputs, RowOf(weights.config, inputs.history, position), inputs.history.dtype, row);
  return row;
}

RowInput CandidateRow(const Weights& weights, const PreparedRequest& request, size_t index) {
  const ModelConfig& config = weights.config;
  RowInput row = PlacedRow(config, request, request.history_tokens);
  if (const auto* const ids = std::get_if<IdInputs>(&request.inputs)) {
    SetToken(weights, request.gathered, ids->CandidateToken(index), row);
    return row;
  }
  const auto& inputs = std::get<VectorInputs>(request.inputs);
  SetVector(inputs, RowOf(config, inputs.candidates, static_cast<int64_t>(index)),
            inputs.candidates.dtype, row);
  if (inputs.gpu_states != nullptr) row.gpu_state = inputs.gpu_states + index * config.hidden_size;
  return row;
}

int64_t KeyTime(const ModelConfig& config, const PreparedRequest& request, int32_t position) {
  return EventTime(request, EventAt(config, position));
}

void SetCacheTokens(const ModelConfig& config, std::vector<uint64_t> keys,
                    PreparedRequest& request) {
  std::vector<uint64_t>& tokens = request.cache_tokens = std::move(keys);
  tokens.resize(request.history_tokens);
  if (!config.uses_time() && !config.positions_from_end) return;
  for (int32_t position = 0; position < request.history_tokens; ++position) {
    const RowInput row = PlacedRow(config, request, position);
    const std::array<int64_t, 5> parts = {
        static_cast<int64_t>(tokens[position]), row.position_row, row.age_row, row.query_time,
        config.form.time_buckets.empty() ? 0 : KeyTime(config, request, position)};
    tokens[position] = Hash64(std::as_bytes(std::span(parts)), 0);
  }
}

void SetCacheTokens(const ModelConfig& config, PreparedRequest& request) {
  const auto& ids = std::get<IdInputs>(request.inputs);
  std::vector<uint64_t> keys(request.history_tokens);
  for (int32_t position = 0; position < std::ssize(keys); ++position)
    keys[position] = static_cast<uint64_t>(ids.HistoryToken(position).id);
  SetCacheTokens(config, std::move(keys), request);
}

}  // namespace reckv
