// Shares out a pass's attention among the blocks of one launch.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "hstu/backend/backend.h"
#include "hstu/backend/cuda/kernels.h"

namespace reckv::cuda {

// What an item costs besides its keys, in tiles of keys: fetching Q, and writing and rereading
// sums.
inline constexpr double kItemOverheadSteps = 1.5;

class AttentionSchedule {
 public:
  // For a launch of `blocks`, which all run at once.
  AttentionSchedule(int heads, int blocks, int32_t window)
      : heads_(heads), blocks_(blocks), window_(window) {}

  // Splits long ranges of keys as far as that lets the launch finish sooner, so that a few queries
  // over a long history still fill the GPU. `rows` counts those outside `runs` too.
  void Plan(std::span<const RowRun> runs, int32_t rows);

  // Splitting adds at most so many tiles.
  int32_t max_extra_tiles() const;

  std::span<const AttentionTile> tiles() const { return tiles_; }  // Longest first.
  RowPartials partials_of(int32_t row) const { return row_partials_[row]; }
  int32_t partials() const { return partials_; }

 private:
  // The length, in tiles of keys, beyond which a range is split.
  int32_t ChooseLongest();
  // Of the slowest block, with `lengths_` for the tiles.
  double FinishingTime();

  const int heads_;
  const int blocks_;
  const int32_t window_;

  std::vector<AttentionTile> tiles_;
  std::vector<RowPartials> row_partials_;
  int32_t partials_ = 0;

  // Kept only for their memory.
  std::vector<AttentionTile> unsplit_;
  std::vector<int32_t> lengths_;
  std::vector<double> loads_;
};

}  // namespace reckv::cuda
