#include "hstu/input/request_rows.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "base/hash.h"

namespace reckv {
namespace {

constexpr RowInput kBlankRow = {.table_row = IdTable::kUnlisted, .table = 0, .position_row = 0};

// Context counts as part of the first event.
size_t EventAt(const ModelConfig& config, int32_t position) {
  return std::max<int64_t>(position - config.Tokens(0), 0) / config.tokens_per_event();
}

int64_t EventTime(const PreparedRequest& request, size_t event) {
  return event < request.timestamps.size() ? request.timestamps[event] : request.now;
}

void PlaceInTime(const ModelConfig& config, const PreparedRequest& request, int32_t position,
                 RowInput& row) {
  const size_t event = EventAt(config, position);
  const int64_t own = EventTime(request, event);
  row.age_row = BucketOf(config.age_buckets, std::max<int64_t>(request.now - own, 0));
  if (config.form.time_buckets.empty()) return;
  row.query_time = config.form.next_time ? EventTime(request, event + 1) : own;
  row.own_bucket = BucketOf(config.form.time_buckets, std::abs(row.query_time - own));
}

// Sets all that the row at `position` has, apart from its id or vector.
void Place(const ModelConfig& config, const PreparedRequest& request, int32_t position,
           RowInput& row) {
  const int32_t distance = config.positions_from_end ? request.history_tokens - position : position;
  row.position_row = std::min(distance, std::max(config.position_buckets - 1, 0));
  if (config.uses_time()) PlaceInTime(config, request, position, row);
}

// Points `row` at the token's gathered embedding, if there is one.
bool SetGathered(const Weights& weights, const GatheredRows& gathered, IdToken token,
                 RowInput& row) {
  const Tensor& table = weights.embeddings[token.table];
  if (!table.only_in_file()) return false;
  const auto found = gathered.rows.find(token);
  if (found == gathered.rows.end()) return false;
  row.vector = found->second;
  row.vector_dtype = table.dtype;
  return true;
}

void SetToken(const Weights& weights, const GatheredRows& gathered, IdToken token, RowInput& row) {
  if (!gathered.rows.empty() && SetGathered(weights, gathered, token, row)) return;
  row.table = token.table;
  row.table_row = weights.id_tables[token.table].RowOfId(token.id);
}

void SetVector(const VectorInputs& inputs, const std::byte* vector, DType dtype, RowInput& row) {
  row.vector = vector;
  row.vector_dtype = dtype;
  row.vector_on_gpu = inputs.on_gpu;
  row.scaling_seqlen = inputs.scaling_seqlen;
}

std::span<RowInput> Append(size_t count, const RowInput& row, std::vector<RowInput>& rows) {
  rows.insert(rows.end(), count, row);
  return std::span(rows).last(count);
}

}  // namespace

void AppendHistoryRows(const Weights& weights, const PreparedRequest& request, TokenRange tokens,
                       std::vector<RowInput>& rows) {
  const ModelConfig& config = weights.config;
  const auto* const ids = std::get_if<IdInputs>(&request.inputs);
  int32_t position = tokens.begin;
  for (RowInput& row : Append(tokens.end - tokens.begin, kBlankRow, rows)) {
    Place(config, request, position, row);
    if (ids != nullptr) {
      SetToken(weights, request.gathered, ids->HistoryToken(position), row);
    } else {
      const auto& inputs = std::get<VectorInputs>(request.inputs);
      SetVector(inputs, RowOf(config, inputs.history, position), inputs.history.dtype, row);
    }
    ++position;
  }
}

void AppendCandidateRows(const Weights& weights, const PreparedRequest& request, size_t first,
                         size_t count, std::vector<RowInput>& rows) {
  const ModelConfig& config = weights.config;
  RowInput placed = kBlankRow;  // All candidates have one position and one time.
  Place(config, request, request.history_tokens, placed);
  const std::span<RowInput> added = Append(count, placed, rows);
  if (const auto* const ids = std::get_if<IdInputs>(&request.inputs)) {
    constexpr size_t kPrefetched = 64;
    for (size_t i = 0; i < count; ++i) {
      if (i % kPrefetched == 0 && request.gathered.rows.empty())
        weights.item_ids().Prefetch(
            ids->candidates.subspan(first + i, std::min(kPrefetched, count - i)));
      SetToken(weights, request.gathered, ids->CandidateToken(first + i), added[i]);
    }
    return;
  }
  const auto& inputs = std::get<VectorInputs>(request.inputs);
  for (size_t i = 0; i < count; ++i) {
    SetVector(inputs, RowOf(config, inputs.candidates, static_cast<int64_t>(first + i)),
              inputs.candidates.dtype, added[i]);
    if (inputs.gpu_states != nullptr)
      added[i].gpu_state = inputs.gpu_states + (first + i) * config.hidden_size;
  }
}

int64_t KeyTime(const ModelConfig& config, const PreparedRequest& request, int32_t position) {
  return EventTime(request, EventAt(config, position));
}

std::vector<uint64_t> CacheTokens(const ModelConfig& config, const PreparedRequest& request,
                                  std::vector<uint64_t> keys) {
  std::vector<uint64_t> tokens = std::move(keys);
  tokens.resize(request.history_tokens);
  if (!config.uses_time() && !config.positions_from_end) return tokens;
  for (int32_t position = 0; position < request.history_tokens; ++position) {
    RowInput row = kBlankRow;
    Place(config, request, position, row);
    const std::array<int64_t, 5> parts = {
        static_cast<int64_t>(tokens[position]), row.position_row, row.age_row, row.query_time,
        config.form.time_buckets.empty() ? 0 : KeyTime(config, request, position)};
    tokens[position] = Hash64(std::as_bytes(std::span(parts)), 0);
  }
  return tokens;
}

std::vector<uint64_t> CacheTokensOfIds(const ModelConfig& config, const PreparedRequest& request,
                                       std::span<const TokenTable> tables) {
  const TokenTable bare_ids;
  const auto table = [&](size_t index) { return tables.empty() ? &bare_ids : &tables[index]; };
  const auto& ids = std::get<IdInputs>(request.inputs);
  const size_t items = ids.context.size();
  std::vector<uint64_t> keys(items + ids.items.size() + ids.actions.size());
  // This order follows IdInputs::HistoryToken.
  for (size_t i = 0; i < items; ++i) table(i)->Name(ids.context.subspan(i, 1), &keys[i]);
  table(items)->Name(ids.items, keys.data() + items, config.tokens_per_event());
  if (!ids.actions.empty()) table(items + 1)->Name(ids.actions, &keys[items + 1], 2);
  return CacheTokens(config, request, std::move(keys));
}

}  // namespace reckv
