// What each token of a request starts from, and the name by which the cache knows that.
#pragma once

#include <cstdint>
#include <vector>

#include "hstu/backend/backend.h"
#include "hstu/weights/weights.h"
#include "reckv/hstu.h"
#include "reckv/stack.h"

namespace reckv {

// A stack's request is a Request whose items are its keys and whose candidates are row numbers,
// with these beside it.
struct RequestVectors {
  Vectors history;
  Vectors candidates;
  float scaling_seqlen = 0;  // 0 is the model's.
  bool on_gpu = false;
  // If set, the candidates' states are written here. Their Answer has them only `for_audit`.
  float* gpu_states = nullptr;
  bool for_audit = false;
};

// Moves the last item to the candidates, so that a pass gives its state even if the rest is cached.
// Its action goes. Its timestamp stays, as one more than there are items.
void MakeLastItemTheCandidate(Request& request);

// Borrows its arguments. The request has passed CheckRequest.
class RequestRows {
 public:
  RequestRows(const Weights& weights, const Request& request,
              const RequestVectors* vectors = nullptr);

  RowInput HistoryRow(int32_t position) const;
  RowInput CandidateRow(int64_t id) const;
  int64_t KeyTime(int32_t position) const { return EventTime(EventAt(position)); }

  // One for each history token. Everything that its K and V depend on is in it or those before it.
  std::vector<uint64_t> CacheTokens() const;

 private:
  size_t EventAt(int32_t position) const;
  int64_t EventTime(size_t event) const;
  // All but the table and its row.
  RowInput Place(int32_t position, size_t event) const;
  void SetVector(const Vectors& vectors, int64_t index, RowInput& row) const;

  const Weights& weights_;
  const ModelConfig& config_;
  const Request& request_;
  const RequestVectors* vectors_;
  int64_t now_;
};

}  // namespace reckv
