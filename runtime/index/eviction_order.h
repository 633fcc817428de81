#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "storage/ssd/ssd_format.h"

namespace reckv {

// Decides which slot of a tier goes next. A slot of rank r ages 2^r times slower than one of rank
// 0, and the oldest goes; with a single rank this is LRU. Every operation takes constant time.
class EvictionOrder {
 public:
  static constexpr int kRanks = 8;

  explicit EvictionOrder(uint32_t slots);

  bool contains(SlotId slot) const { return nodes_[Index(slot)].next != kNone; }
  // Adds the slot, or moves it, to the young end of `rank`.
  void Renew(SlotId slot, int rank);
  // Puts a removed slot back at the old end of its rank, as old as it was.
  void Restore(SlotId slot);
  void Remove(SlotId slot);
  std::optional<SlotId> Oldest() const;
  // Up to `count` slots from the old ends, lowest rank first.
  std::vector<SlotId> SomeOld(size_t count) const;

 private:
  static constexpr uint32_t kNone = UINT32_MAX;

  struct Node {
    uint32_t previous = kNone;
    uint32_t next = kNone;
    uint64_t stamp : 56 = 0;
    uint64_t rank : 8 = 0;
  };

  // Each rank is a ring through one extra node, whose `next` is its oldest slot.
  uint32_t Ring(int rank) const { return static_cast<uint32_t>(nodes_.size()) - kRanks + rank; }
  void InsertAfter(uint32_t previous, uint32_t node);

  std::vector<Node> nodes_;
  uint64_t clock_ = 0;
};

}  // namespace reckv
