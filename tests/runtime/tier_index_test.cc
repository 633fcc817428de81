#include "runtime/index/tier_index.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <list>
#include <map>
#include <random>

namespace reckv {
namespace {

BlockInfo Block(uint64_t id, uint32_t position = 0) {
  return {.key = Hash128(std::as_bytes(std::span(&id, 1))), .position = position};
}

// The slow twin is a list of blocks, oldest first.
TEST(TierIndexTest, EvictsAsAPlainLruListDoesAndNeverALeasedBlock) {
  constexpr uint32_t kSlots = 12;
  std::mt19937 random(1);
  TierIndex index(kSlots, EvictionPolicy());
  std::list<uint64_t> twin;
  std::optional<std::pair<uint64_t, Lease>> held;

  for (int i = 0; i < 20'000; ++i) {
    const uint64_t id = random() % 30;
    const std::optional<SlotId> slot = index.Find(Block(id).key);
    ASSERT_EQ(slot.has_value(), std::ranges::count(twin, id) == 1) << "operation " << i;
    const auto is_held = [&](uint64_t block) { return held && held->first == block; };
    if (!slot) {
      if (twin.size() == kSlots) twin.erase(std::ranges::find_if_not(twin, is_held));
      ASSERT_TRUE(index.Publish(index.Allocate(), Block(id)));
      twin.push_back(id);
    } else if (const uint32_t choice = random() % 20; choice == 0) {
      held.emplace(id, index.Acquire(*slot));
    } else if (choice == 1 && !is_held(id)) {
      index.Drop(*slot);
      twin.remove(id);
    } else {
      index.Touch(*slot);
      twin.remove(id);
      twin.push_back(id);
    }
  }
}

TEST(TierIndexTest, DroppedSlotIsReusedOnlyAfterItsLastLease) {
  TierIndex index(1, EvictionPolicy());
  Lease lease = index.Allocate();
  index.Publish(lease, Block(1));
  index.Drop(lease.slot());
  EXPECT_FALSE(index.Find(Block(1).key));
  EXPECT_FALSE(index.Allocate());
  lease = {};
  EXPECT_TRUE(index.Allocate());
}

TEST(TierIndexTest, WeightedPolicyGivesUpTheCheapFrontFirst) {
  TierIndex index(2, EvictionPolicy(Eviction::kWeighted, /*attention_width=*/64));
  index.Publish(index.Allocate(), Block(1, /*position=*/2000));
  index.Publish(index.Allocate(), Block(2, /*position=*/0));
  index.Allocate();
  EXPECT_TRUE(index.Find(Block(1).key));
  EXPECT_FALSE(index.Find(Block(2).key));
}

TEST(TierIndexTest, AWishedSlotIsGivenOnlyIfItIsVacantOrNearlyTheOldest) {
  TierIndex index(64, EvictionPolicy());
  const auto slot_for = [&](uint32_t wished) {
    const Lease lease = index.Allocate(std::nullopt, /*spare=*/false, SlotId{wished});
    index.Publish(lease, Block(index.blocks() + 100 * index.evictions()));
    return Index(lease.slot());
  };
  EXPECT_EQ(slot_for(63), 63);
  for (uint32_t slot = 0; slot < 63; ++slot) EXPECT_EQ(slot_for(63), slot);
  EXPECT_EQ(slot_for(10), 63);
  EXPECT_EQ(slot_for(1), 1);
  const Lease held = index.Acquire(SlotId{2});
  EXPECT_EQ(slot_for(2), 0);
  index.Expire(SlotId{20});
  EXPECT_EQ(slot_for(3), 20);
}

}  // namespace
}  // namespace reckv
