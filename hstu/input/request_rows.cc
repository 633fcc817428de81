#include "hstu/input/request_rows.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "base/hash.h"
#include "hstu/input/id_request.h"

namespace reckv {

void MakeLastItemTheCandidate(Request& request) {
  request.candidates = {request.items.back()};
  request.items.pop_back();
  if (!request.actions.empty()) request.actions.pop_back();
}

RequestRows::RequestRows(const Weights& weights, const Request& request,
                         const RequestVectors* vectors)
    : weights_(weights),
      config_(weights.config),
      request_(request),
      vectors_(vectors),
      now_(request.time.value_or(request.timestamps.empty() ? 0 : request.timestamps.back())) {}

// Context counts as part of the first event.
size_t RequestRows::EventAt(int32_t position) const {
  return std::max(position - ItemTable(request_), 0) / config_.tokens_per_event();
}

int64_t RequestRows::EventTime(size_t event) const {
  return event < request_.timestamps.size() ? request_.timestamps[event] : now_;
}

RowInput RequestRows::Place(int32_t position, size_t event) const {
  if (config_.positions_from_end) position = HistoryTokens(request_) - position;
  RowInput row = {.table_row = IdTable::kUnlisted,
                  .table = 0,
                  .position_row = std::min(position, std::max(config_.position_buckets - 1, 0))};
  if (!config_.uses_time()) return row;
  const int64_t own = EventTime(event);
  row.age_row = BucketOf(config_.age_buckets, std::max<int64_t>(now_ - own, 0));
  if (config_.form.time_buckets.empty()) return row;
  row.query_time = config_.form.next_time ? EventTime(event + 1) : own;
  row.own_bucket = BucketOf(config_.form.time_buckets, std::abs(row.query_time - own));
  return row;
}

void RequestRows::SetVector(const Vectors& vectors, int64_t index, RowInput& row) const {
  row.vector = static_cast<const std::byte*>(vectors.data) +
               index * config_.hidden_size * ElementBytes(vectors.dtype);
  row.vector_dtype = vectors.dtype;
  row.vector_on_gpu = vectors_->on_gpu;
  row.scaling_seqlen = vectors_->scaling_seqlen;
}

RowInput RequestRows::HistoryRow(int32_t position) const {
  RowInput row = Place(position, EventAt(position));
  if (vectors_ != nullptr) {
    SetVector(vectors_->history, position, row);
    return row;
  }
  const Token token = TokenAt(request_, position);
  row.table = token.table;
  row.table_row = weights_.id_tables[token.table].RowOfId(token.id);
  return row;
}

RowInput RequestRows::CandidateRow(int64_t id) const {
  RowInput row = Place(HistoryTokens(request_), request_.items.size());
  if (vectors_ != nullptr) {
    SetVector(vectors_->candidates, id, row);
    if (vectors_->gpu_states != nullptr)
      row.gpu_state = vectors_->gpu_states + id * config_.hidden_size;
    return row;
  }
  row.table = ItemTable(request_);
  row.table_row = weights_.id_tables[row.table].RowOfId(id);
  return row;
}

std::vector<uint64_t> RequestRows::CacheTokens() const {
  std::vector<uint64_t> tokens = reckv::CacheTokens(request_);
  if (!config_.uses_time() && !config_.positions_from_end) return tokens;
  for (int32_t position = 0; position < std::ssize(tokens); ++position) {
    const RowInput row = Place(position, EventAt(position));
    const std::array<int64_t, 5> parts = {
        static_cast<int64_t>(tokens[position]), row.position_row, row.age_row, row.query_time,
        config_.form.time_buckets.empty() ? 0 : KeyTime(position)};
    tokens[position] = Hash64(std::as_bytes(std::span(parts)), 0);
  }
  return tokens;
}

}  // namespace reckv
