// What each token of a prepared request starts from, and the name by which the cache knows that.
#pragma once

#include <cstdint>
#include <vector>

#include "hstu/backend/backend.h"
#include "hstu/input/prepared_request.h"
#include "hstu/weights/weights.h"

namespace reckv {

// The rows may point into `request.gathered`.
void AppendHistoryRows(const Weights& weights, const PreparedRequest& request, TokenRange tokens,
                       std::vector<RowInput>& rows);
void AppendCandidateRows(const Weights& weights, const PreparedRequest& request, size_t first,
                         size_t count, std::vector<RowInput>& rows);
// Gives the time of the event that the token at `position` belongs to.
int64_t KeyTime(const ModelConfig& config, const PreparedRequest& request, int32_t position);

// Sets `cache_tokens` from a key for each history token, into which it mixes whatever else the
// token's row depends on: its times, and its distance from the end. Further keys are dropped.
void SetCacheTokens(const ModelConfig& config, std::vector<uint64_t> keys,
                    PreparedRequest& request);
// Does the same for a request of ids. A position implies its table, so a bare id serves as a key.
void SetCacheTokens(const ModelConfig& config, PreparedRequest& request);

inline const std::byte* RowOf(const ModelConfig& config, const Vectors& vectors, int64_t index) {
  return static_cast<const std::byte*>(vectors.data) +
         index * config.hidden_size * ElementBytes(vectors.dtype);
}

}  // namespace reckv
