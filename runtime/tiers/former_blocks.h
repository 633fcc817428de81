// The second lookup, for blocks that were stored under a history's former name. Such a key is only
// ever read, and only below the host: a block takes its present key as it is loaded.
#pragma once

#include <span>
#include <vector>

#include "runtime/tiers/tiers.h"

namespace reckv {

// What the blocks of some histories were formerly called, by their places among those blocks.
class FormerBlocks {
 public:
  // Adds a history whose `blocks` start at place `first`. Its former name is asked for only if this
  // machine lacks a block that a folder, or a shared tier that the caller `will_ask`, may have.
  void Add(Context& context, const Tiers& tiers, const BlockKeys& keys, const History& history,
           std::span<const BlockInfo> blocks, size_t first, bool will_ask) RECKV_MAY_YIELD;

  // Null if the block needs no second lookup.
  const BlockInfo* at(size_t place) const {
    return place < blocks_.size() && blocks_[place].history_length > 0 ? &blocks_[place] : nullptr;
  }

 private:
  std::vector<BlockInfo> blocks_;
};

}  // namespace reckv
