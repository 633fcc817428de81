// A workload as the cache sees it: the keys of its blocks.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "benchmarks/workload/workload.h"

namespace reckv::bench {

// The workload against a cache that never evicts. The tokens leave out the warm-up.
struct Demand {
  // A tier of so many blocks evicts none that could still hit. Only lru is sure to evict the blocks
  // of old weights first.
  uint64_t AmpleBlocks(Eviction eviction) const {
    return eviction == Eviction::kLru ? blocks : blocks_of_all_releases;
  }

  uint64_t tokens = 0;           // Of all histories.
  uint64_t reusable_tokens = 0;  // Counting whole pages and the floor.
  uint64_t reusable_tokens_without_releases = 0;
  uint64_t blocks = 0;  // The working set: the most distinct ones under any one release.
  uint64_t blocks_of_all_releases = 0;
  uint64_t longest_pages = 0;
  double working_set_gb = 0;  // As the lower tiers store it.
};

// A server tells only where the tokens that it read came from.
inline Demand DemandSeenIn(const TokenCounts& tokens) {
  return {.tokens = tokens.gpu + tokens.cpu + tokens.ssd + tokens.remote + tokens.computed};
}

// What nobody computed, whether for a request or ahead of it. Tokens beyond a model's window count
// too, though no tier had to supply them.
inline uint64_t Reused(const TokenCounts& tokens, const Demand& demand,
                       uint64_t computed_ahead = 0) {
  return demand.tokens - std::min(demand.tokens, tokens.computed + computed_ahead);
}
inline double Share(double part, double whole) { return whole > 0 ? part / whole : 0; }
inline double HitRate(const TokenCounts& tokens, const Demand& demand,
                      uint64_t computed_ahead = 0) {
  return Share(Reused(tokens, demand, computed_ahead), demand.tokens);
}

// A request's history.
struct KeyedHistory {
  UserId user = 0;
  int32_t tokens = 0;
  int32_t pages = 0;
  // BlockKey::low of each whole page. None under the reuse floor.
  std::span<const uint64_t> keys;
  int32_t window = 0;    // As History::window.
  uint64_t weights = 0;  // XOR it into each key: no two releases share a block.
};

// Until the cap slides it, a user's history only grows. So the longest one of each such run is
// hashed, once, and the earlier visits share its keys, unless the model's keys change with appends.
class Traffic {
 public:
  // Borrows the first three. `warmup` is fewer requests than the workload has. Takes 20 to 40 bytes
  // for each block, and refuses traffic for which memory lacks that.
  static Result<Traffic> Hash(const Workload& workload, const ModelConfig& config,
                              const Options& options, size_t warmup);

  const Workload& workload() const { return workload_; }
  const ModelConfig& config() const { return config_; }
  const Options& options() const { return options_; }
  size_t warmup() const { return warmup_; }
  const Demand& demand() const { return demand_; }

  KeyedHistory HistoryOf(size_t request) const;
  // How many of its first blocks an earlier request of its release had too.
  uint32_t BlocksSeenBefore(size_t request) const { return blocks_seen_before_[request]; }

 private:
  Traffic(const Workload& workload, const ModelConfig& config, const Options& options,
          size_t warmup)
      : workload_(workload),
        config_(config),
        options_(options),
        cap_(options, config),
        warmup_(warmup) {}

  int32_t TokensOf(const Visit& visit) const;
  // Sets first_keys_, and gives the requests that end a run, in the order of their keys.
  std::vector<size_t> FindRuns(uint64_t& keys);
  // Also sets blocks_seen_before_.
  Demand MeasureDemand(bool with_releases);

  const Workload& workload_;
  const ModelConfig& config_;
  const Options& options_;
  const HistoryCap cap_;
  const size_t warmup_;
  std::vector<uint64_t> keys_;
  std::vector<uint64_t> first_keys_;  // By request: an index into keys_.
  std::vector<uint32_t> blocks_seen_before_;
  Demand demand_;
};

}  // namespace reckv::bench
