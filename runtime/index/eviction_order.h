#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "storage/ssd/ssd_format.h"

namespace reckv {

// Decides which slot of a tier goes next. A slot of rank r ages 2^r times slower than one of rank
// 0, and the oldest goes; with a single rank this is LRU. Every operation takes constant time.
class EvictionOrder {
 public:
  static constexpr int kRanks = 8;
  // The slots of this further rank can be asked for by themselves. Renewing one ages no other.
  static constexpr int kSpareRank = kRanks;
  static constexpr size_t kMaxZones = 64;

  // The slots are divided into zones, each of which has an order of its own and ends before its
  // entry of `zone_ends`. Slots of kSpareRank age as those of `spare_ages_as` do.
  EvictionOrder(std::span<const uint32_t> zone_ends, int spare_ages_as);

  size_t ZoneOf(SlotId slot) const { return nodes_[Index(slot)].zone; }

  void Prefetch(SlotId slot) const { __builtin_prefetch(&nodes_[Index(slot)]); }
  bool contains(SlotId slot) const { return nodes_[Index(slot)].next != kNone; }
  // Adds the slot, or moves it, to the young end of `rank`.
  void Renew(SlotId slot, int rank);
  // Puts a removed slot back at the old end of its rank, as old as it was.
  void Restore(SlotId slot);
  // Moves the slot to the old end of rank 0, as old as can be.
  void Expire(SlotId slot);
  void Remove(SlotId slot);
  // The oldest slot. With a `preferred` zone, the slots of the others count as half their age.
  std::optional<SlotId> Oldest(std::optional<size_t> preferred, bool only_spare) const;
  // Whether the slot has 31/32 of the oldest one's age, and none has been expired.
  bool IsNearlyOldest(SlotId slot) const;
  // Up to `count` slots from the old ends, lowest rank first.
  std::vector<SlotId> SomeOld(size_t count) const;

 private:
  static constexpr uint32_t kNone = UINT32_MAX;

  struct Node {
    uint32_t previous = kNone;
    uint32_t next = kNone;
    uint64_t stamp : 54 = 0;
    uint64_t zone : 6 = 0;
    uint64_t rank : 4 = 0;
  };

  // Each rank of each zone is a ring through one extra node, whose `next` is its oldest slot.
  uint32_t Ring(size_t zone, int rank) const {
    return static_cast<uint32_t>(slots_ + rank * zones_ + zone);
  }
  uint64_t AgeOf(const Node& node) const;
  void InsertAfter(uint32_t previous, uint32_t node);

  const uint32_t slots_;
  const size_t zones_;
  const int spare_ages_as_;
  std::vector<Node> nodes_;
  uint64_t clock_ = 0;
};

}  // namespace reckv
