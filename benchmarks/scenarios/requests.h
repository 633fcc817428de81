// The points of a sweep, and seeded requests for them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "benchmarks/common/model_folder.h"
#include "benchmarks/settings/settings.h"

namespace reckv::bench {

// One history length at one batch size. Tokens are counted for one user, without candidates.
struct SweepPoint {
  int history_len = 0;
  int batch_size = 0;
  int64_t request_tokens = 0;  // The history and the appended events.
  int64_t cached_tokens = 0;   // What a hit reuses: the history's whole pages, if over the floor.
  std::string why_uncached;    // Set if that is nothing.
  int64_t unread_tokens = 0;   // Of the cached ones, those beyond the model's window.

  bool operator==(const SweepPoint&) const = default;
};

std::vector<SweepPoint> SweepPoints(const Settings& settings, const ModelConfig& config);

// The request of the user whose id is `index`. Fewer events give a prefix of the same history.
// Users' first tokens differ as far as the model has ids, so they share no block.
Request MakeRequest(const Weights& shape, uint64_t seed, uint32_t index, int events,
                    int candidates);

}  // namespace reckv::bench
