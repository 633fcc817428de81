#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "reckv/options.h"
#include "storage/block_image.h"

namespace reckv {

// Gives a block its rank in the EvictionOrder.
class EvictionPolicy {
 public:
  EvictionPolicy() = default;  // LRU.
  // `attention_width` is heads times head_dim.
  EvictionPolicy(Eviction kind, int64_t attention_width)
      // A token's attention costs as much as its linears once 2.5 widths of tokens precede it.
      : weighted_(kind == Eviction::kWeighted), doubling_position_(attention_width * 5 / 2) {}

  // `reused`: the block has been hit, or its owner has. Such a block ages 8 times slower, so a
  // crowd of one-time visitors mostly evicts itself. docs/sizing.md compares the policies.
  int Rank(const BlockInfo& block, bool reused) const {
    constexpr int kReuseRanks = 3;
    constexpr int kMaxCostRanks = 4;
    if (!weighted_) return 0;
    const uint64_t cost = 1 + block.position / doubling_position_;
    return std::min<int>(std::bit_width(cost) - 1, kMaxCostRanks) + (reused ? kReuseRanks : 0);
  }

 private:
  bool weighted_ = false;
  uint64_t doubling_position_ = 1;
};

}  // namespace reckv
