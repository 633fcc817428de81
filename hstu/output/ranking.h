// From logits to a slate: penalties, a stable sort, and the filters of RankingOptions.
#pragma once

#include <span>
#include <vector>

#include "reckv/hstu.h"

namespace reckv {

// Every option set and in range: the request's value, else the default, else the neutral one.
Result<RankingOptions> ResolveRanking(const RankingOptions& request, const RankingOptions& defaults,
                                      int num_outputs);

// `resolved` comes from ResolveRanking. The request has its full history, whatever the model saw.
std::vector<RankedItem> Rank(const Request& request, std::span<const float> logits, int num_outputs,
                             const RankingOptions& resolved);

}  // namespace reckv
