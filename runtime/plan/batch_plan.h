// Decides which of a batch's cached blocks it uses. Pure functions, which the cache and
// `flexkv_bench --simulate` both call.
#pragma once

#include <cstdint>
#include <span>

#include "base/units.h"
#include "reckv/options.h"
#include "reckv/types.h"
#include "runtime/index/standing.h"
#include "runtime/plan/restore_planner.h"

namespace reckv {

// One history of a batch, and its share of the batch's blocks and pages.
struct Sequence {
  // The history of `tokens` tokens that comes after `previous`, which is empty for the first.
  static Sequence After(const Sequence& previous, UserId user, int32_t tokens,
                        const Options& options);

  template <typename Each>
  auto BlocksOf(Each& batch) const {
    return std::span(batch).subspan(first_block, blocks);
  }

  UserId user = 0;
  int32_t tokens = 0;
  // A block for each whole page, unless the history is under the reuse floor.
  int32_t first_block = 0;
  int32_t blocks = 0;
  int32_t first_page = 0;
  int32_t pages = 0;
  int32_t window = 0;           // As History::window.
  int32_t unread = 0;           // So many of its first blocks are beyond every window.
  uint32_t dropped_events = 0;  // As History::dropped_events.
  bool under_floor = false;
  bool match_under_floor = false;
  Use use = Use::kRequest;  // It is kReturning if its last match is a block of its own user.
};

struct BatchPolicy {
  const Options& options;
  bool prefix_only = false;
};

// Given where a history's blocks were found, gives up those that it may not use: any behind a gap
// in a prefix, and all if they are too few. `last_owner` wrote the last one that was found.
// Also sets Sequence::unread. The routes of those blocks say kCompute.
void KeepUsableMatches(const BatchPolicy& policy, UserId last_owner, Sequence& sequence,
                       std::span<Route> routes);

// Smaller reads waste the disk: see ssd/raw_read in docs/benchmarks.md.
inline constexpr uint64_t kMinSsdReadBytes = 128 * kKiB;
// Redis is quickest with large ranges.
inline constexpr uint64_t kMinRemoteReadBytes = 384 * kKiB;

// How many of a block's layers one read brings from a lower tier: its
// LinkCost::layers_per_transfer.
constexpr int LayersPerRead(uint64_t min_read_bytes, uint64_t layer_bytes) {
  return static_cast<int>(DivCeil(min_read_bytes, layer_bytes));
}

// Under Restore::kAuto, gives up the blocks that are quicker to compute than to load. In any case
// predicts the batch's time. `links.fixed_compute_seconds` is ignored. Under a window, a block that
// is given up calls for all those before it, so that none stays unread.
RestoreSplit SplitRestore(const BatchPolicy& policy, const ComputeCost& cost,
                          const RestoreCosts& links, std::span<Sequence> batch,
                          std::span<Route> routes);

}  // namespace reckv
