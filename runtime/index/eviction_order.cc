#include "runtime/index/eviction_order.h"

namespace reckv {

EvictionOrder::EvictionOrder(std::span<const uint32_t> zone_ends, int spare_ages_as)
    : slots_(zone_ends.back()),
      zones_(zone_ends.size()),
      spare_ages_as_(spare_ages_as),
      nodes_(slots_ + zones_ * (kSpareRank + 1)) {
  for (size_t zone = 0, slot = 0; zone < zones_; ++zone) {
    for (; slot < zone_ends[zone]; ++slot) nodes_[slot].zone = zone;
    for (int rank = 0; rank <= kSpareRank; ++rank) {
      const uint32_t ring = Ring(zone, rank);
      nodes_[ring] = {.previous = ring, .next = ring};
    }
  }
}

void EvictionOrder::Renew(SlotId slot, int rank) {
  Remove(slot);
  Node& node = nodes_[Index(slot)];
  node.stamp = rank == kSpareRank ? clock_ : ++clock_;
  node.rank = rank;
  InsertAfter(nodes_[Ring(node.zone, rank)].previous, Index(slot));
}

void EvictionOrder::Restore(SlotId slot) {
  const Node& node = nodes_[Index(slot)];
  InsertAfter(Ring(node.zone, node.rank), Index(slot));
}

void EvictionOrder::Expire(SlotId slot) {
  Remove(slot);
  nodes_[Index(slot)].stamp = 0;
  nodes_[Index(slot)].rank = 0;
  Restore(slot);
}

void EvictionOrder::Remove(SlotId slot) {
  if (!contains(slot)) return;
  Node& node = nodes_[Index(slot)];
  nodes_[node.previous].next = node.next;
  nodes_[node.next].previous = node.previous;
  node.next = kNone;
}

uint64_t EvictionOrder::AgeOf(const Node& node) const {
  const int rank = node.rank == kSpareRank ? spare_ages_as_ : static_cast<int>(node.rank);
  return (clock_ + 1 - node.stamp) << (kRanks - 1 - rank);
}

std::optional<SlotId> EvictionOrder::Oldest(std::optional<size_t> preferred,
                                            bool only_spare) const {
  std::optional<SlotId> oldest;
  uint64_t greatest_age = 0;
  for (uint32_t ring = Ring(0, only_spare ? kSpareRank : 0); ring < nodes_.size(); ++ring) {
    const uint32_t first = nodes_[ring].next;
    if (first == ring) continue;
    const uint64_t age = AgeOf(nodes_[first]) << (preferred == ZoneOf(SlotId{first}) ? 1 : 0);
    if (age > greatest_age) {
      greatest_age = age;
      oldest = SlotId{first};
    }
  }
  return oldest;
}

bool EvictionOrder::IsNearlyOldest(SlotId slot) const {
  if (!contains(slot)) return false;
  const Node& oldest = nodes_[Index(*Oldest(std::nullopt, /*only_spare=*/false))];
  return oldest.stamp != 0 && AgeOf(nodes_[Index(slot)]) >= AgeOf(oldest) - AgeOf(oldest) / 32;
}

std::vector<SlotId> EvictionOrder::SomeOld(size_t count) const {
  std::vector<SlotId> slots;
  for (uint32_t ring = slots_; ring < nodes_.size(); ++ring) {
    for (uint32_t node = nodes_[ring].next; node != ring && slots.size() < count;
         node = nodes_[node].next) {
      slots.push_back(SlotId{node});
    }
  }
  return slots;
}

void EvictionOrder::InsertAfter(uint32_t previous, uint32_t node) {
  const uint32_t next = nodes_[previous].next;
  nodes_[node].previous = previous;
  nodes_[node].next = next;
  nodes_[previous].next = node;
  nodes_[next].previous = node;
}

}  // namespace reckv
