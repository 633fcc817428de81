// Prepares a Model's request, which names its tokens by their ids.
#pragma once

#include "hstu/input/history_cap.h"
#include "hstu/input/prepared_request.h"
#include "hstu/weights/weights.h"

namespace reckv {

// Checks every id and time, and keeps the events that `cap` chooses. It leaves `ranking` and
// `cache_tokens` to the caller.
Result<PreparedRequest> PrepareIds(const Weights& weights, const HistoryCap& cap,
                                   const Request& request);

// Takes a request that is known to be valid as it stands: every event, and every candidate, goes
// through the layers.
PreparedRequest TrustIds(const ModelConfig& config, const Request& request);

// Takes the last item out of a retrieval model's history, since it is computed in every request.
// Its action goes, and its timestamp stays. It becomes the one candidate if its state is `wanted`.
void DetachLastItem(const ModelConfig& config, bool wanted, PreparedRequest& request);

}  // namespace reckv
