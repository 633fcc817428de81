#include "hstu/backend/cuda/attention/schedule.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "base/units.h"

namespace reckv::cuda {
namespace {

// Past so many more items for each block, a finer split evens out less than it adds.
constexpr int kMaxExtraRounds = 4;
// A split that is this near the bound on all finer ones is not worth more of the host's time.
constexpr double kNearEnough = 1.02;

// Calls `visit` with each tile of queries, against all the keys that it sees.
template <typename Visit>
void ForEachWholeTile(std::span<const RowRun> runs, int32_t window, Visit visit) {
  for (const RowRun& run : runs) {
    for (int32_t offset = 0; offset < run.rows; offset += kTileQueries) {
      AttentionTile tile{.first_row = run.first_row + offset,
                         .rows = std::min(kTileQueries, run.rows - offset),
                         .first_position = run.first_position + (run.candidates ? 0 : offset),
                         .first_page = run.first_page,
                         .candidates = run.candidates ? 1 : 0,
                         .first_time = run.first_time};
      if (window > 0)
        tile.key_begin = std::max(tile.first_position - window, 0) / kTileKeys * kTileKeys;
      tile.key_end = run.candidates ? run.first_position : tile.first_position + tile.rows;
      visit(tile);
    }
  }
}

int32_t Steps(const AttentionTile& tile) {
  return DivCeil(tile.key_end - tile.key_begin, kTileKeys);
}

// The first step of one of `splits` parts that are as equal as can be.
int32_t SplitStart(int32_t steps, int32_t split, int32_t splits) {
  return static_cast<int32_t>(int64_t{steps} * split / splits);
}

}  // namespace

int32_t AttentionSchedule::max_extra_tiles() const {
  return DivCeil(kMaxExtraRounds * blocks_, heads_);
}

double AttentionSchedule::FinishingTime() {
  loads_.assign(blocks_, 0);
  int round = 0;
  int place = 0;
  for (const int32_t steps : lengths_) {
    for (int head = 0; head < heads_; ++head) {
      // A round's order is its own inverse.
      loads_[ItemOfBlock(round, place, blocks_) - round * blocks_] += steps + kItemOverheadSteps;
      if (++place < blocks_) continue;
      place = 0;
      ++round;
    }
  }
  return std::ranges::max(loads_);
}

int32_t AttentionSchedule::ChooseLongest() {
  int64_t all_steps = 0;
  for (const AttentionTile& tile : unsplit_) all_steps += Steps(tile);
  // An item of over twice a block's share is never the best.
  auto longest = static_cast<int32_t>(
      std::min<int64_t>(2 * DivCeil<int64_t>(all_steps * heads_, blocks_), INT32_MAX));
  int32_t best = std::max(longest, 1);
  for (double best_time = INFINITY; longest > 0; longest = lengths_.front() - 1) {
    lengths_.clear();
    for (const AttentionTile& tile : unsplit_) {
      const int32_t steps = Steps(tile);
      const int32_t splits = DivCeil(steps, longest);
      for (int32_t split = 0; split < splits; ++split)
        lengths_.push_back(SplitStart(steps, split + 1, splits) - SplitStart(steps, split, splits));
    }
    const double mean_time = (static_cast<double>(all_steps) +
                              kItemOverheadSteps * static_cast<double>(lengths_.size())) *
                             heads_ / blocks_;
    if (lengths_.size() > unsplit_.size() + max_extra_tiles() ||
        best_time <= kNearEnough * mean_time)
      break;
    std::ranges::sort(lengths_, std::greater());
    if (const double time = FinishingTime(); time < best_time) {
      best_time = time;
      best = longest;
    }
  }
  return best;
}

void AttentionSchedule::Plan(std::span<const RowRun> runs, int32_t rows) {
  unsplit_.clear();
  ForEachWholeTile(runs, window_, [&](const AttentionTile& tile) { unsplit_.push_back(tile); });
  const int32_t longest = ChooseLongest();

  tiles_.clear();
  row_partials_.assign(rows, {});
  partials_ = 0;
  for (const AttentionTile& whole : unsplit_) {
    const int32_t steps = Steps(whole);
    const int32_t splits = DivCeil(steps, longest);
    for (int32_t split = 0; split < splits; ++split) {
      AttentionTile& tile = tiles_.emplace_back(whole);
      tile.key_begin = whole.key_begin + SplitStart(steps, split, splits) * kTileKeys;
      tile.key_end = std::min(whole.key_end,
                              whole.key_begin + SplitStart(steps, split + 1, splits) * kTileKeys);
      tile.first_partial = partials_ + split;
      tile.splits = splits;
    }
    for (int32_t row = 0; row < whole.rows; ++row, partials_ += splits) {
      row_partials_[whole.first_row + row] = {partials_, splits};
    }
  }
  std::ranges::sort(tiles_, std::greater(), Steps);
}

}  // namespace reckv::cuda
