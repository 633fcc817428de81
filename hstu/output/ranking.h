// From a request's options and its candidates' logits to a slate.
#pragma once

#include <span>
#include <vector>

#include "hstu/output/pacer.h"
#include "hstu/output/shortlist.h"
#include "reckv/hstu.h"

namespace reckv {

// Every option set and in range: the request's value, else the default, else the neutral one.
Result<RankingOptions> ResolveRanking(const RankingOptions& request, const RankingOptions& defaults,
                                      int num_outputs);

// Ranks the request's candidates. `resolved` comes from ResolveRanking. The request has its full
// history, whatever the model saw.
Result<std::vector<RankedItem>> Rank(const Request& request, std::span<const float> logits,
                                     int num_outputs, const RankingOptions& resolved, Pacer& pacer);
// The most memory that Rank holds, with its result.
uint64_t RankPeakBytes(const RankingShape& shape);

}  // namespace reckv
