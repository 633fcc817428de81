// What each token of a prepared request starts from, and the name by which the cache knows that.
#pragma once

#include <cstdint>
#include <vector>

#include "hstu/backend/backend.h"
#include "hstu/input/prepared_request.h"
#include "hstu/input/token_table.h"
#include "hstu/weights/weights.h"

namespace reckv {

// The rows may point into `request.gathered`.
void AppendHistoryRows(const Weights& weights, const PreparedRequest& request, TokenRange tokens,
                       std::vector<RowInput>& rows);
void AppendCandidateRows(const Weights& weights, const PreparedRequest& request, size_t first,
                         size_t count, std::vector<RowInput>& rows);
// Gives the time of the event that the token at `position` belongs to.
int64_t KeyTime(const ModelConfig& config, const PreparedRequest& request, int32_t position);

// Gives the cache's tokens, from a key for each history token. It mixes into them whatever else a
// token's row depends on: its times, and its distance from the end. Further keys are dropped.
std::vector<uint64_t> CacheTokens(const ModelConfig& config, const PreparedRequest& request,
                                  std::vector<uint64_t> keys);
// Does the same for a request of ids. `tables` has one for each of Weights::embeddings. If it is
// empty, a bare id serves as a key, which only tells apart the histories of one set of weights.
std::vector<uint64_t> CacheTokensOfIds(const ModelConfig& config, const PreparedRequest& request,
                                       std::span<const TokenTable> tables = {});

inline const std::byte* RowOf(const ModelConfig& config, const Vectors& vectors, int64_t index) {
  return static_cast<const std::byte*>(vectors.data) +
         index * config.hidden_size * ElementBytes(vectors.dtype);
}

}  // namespace reckv
