#include "runtime/index/tier_index.h"

#include <algorithm>

namespace reckv {

TierIndex::TierIndex(std::span<const uint32_t> zone_ends, EvictionPolicy policy, bool retains)
    : policy_(policy),
      retains_(retains),
      slots_(zone_ends.back()),
      listed_(0, ByKey{slots_.data()}, ByKey{slots_.data()}),
      vacant_(zone_ends.size()),
      order_(zone_ends, policy.Rank({}, /*reused=*/true)) {
  // With this much room the table cleans itself in place and never has to grow.
  listed_.reserve(size_t{capacity()} + capacity() / 6);
  for (size_t zone = 0; zone < zone_ends.size(); ++zone)
    vacant_[zone].reserve(zone_ends[zone] - (zone > 0 ? zone_ends[zone - 1] : 0));
  for (uint32_t slot = capacity(); slot > 0; --slot) Vacate(SlotId{slot - 1});
}

bool TierIndex::AimAt(const BlockKey& key) const {
  const auto found = listed_.find(key);
  if (found != listed_.end()) next_guess_ = Index(*found);
  return found != listed_.end();
}

void TierIndex::PrefetchRun(std::span<const BlockInfo> blocks) const {
  constexpr size_t kMostSlots = 128;  // The processor follows a longer run by itself.
  if (blocks.empty() || !AimAt(blocks.front().key)) return;
  const size_t end =
      std::min<size_t>(next_guess_ + std::min(blocks.size(), kMostSlots), capacity());
  for (uint32_t slot = next_guess_; slot < end; ++slot) {
    __builtin_prefetch(&slots_[slot]);
    order_.Prefetch(SlotId{slot});
  }
}

Lease TierIndex::Allocate(std::optional<size_t> preferred, bool spare,
                          std::optional<SlotId> wished) {
  const bool may_have = wished && leases(*wished) == 0;
  std::optional<SlotId> slot = may_have && !listed(*wished) ? wished : TakeVacant(preferred);
  if (!slot) slot = TakeRetired();
  if (!slot && spare_ + (spare ? 1 : 0) > spare_share())
    slot = TakeOldest(preferred, /*only_spare=*/true);
  if (!slot && may_have && order_.IsNearlyOldest(*wished)) slot = wished;
  if (!slot) slot = TakeOldest(preferred, /*only_spare=*/false);
  if (!slot) return {};
  Lease lease = Acquire(*slot);
  evictions_ += listed(*slot) ? 1 : 0;
  Drop(*slot);
  SetStanding(*slot, {.spare = spare});
  return lease;
}

std::optional<SlotId> TierIndex::TakeVacant(std::optional<size_t> preferred) {
  for (size_t tried = 0; tried < vacant_.size(); ++tried) {
    std::vector<SlotId>& vacant = vacant_[(preferred.value_or(0) + tried) % vacant_.size()];
    while (!vacant.empty()) {
      const SlotId slot = vacant.back();
      vacant.pop_back();
      slots_[Index(slot)].in_vacant = false;
      if (leases(slot) == 0 && !listed(slot)) return slot;
    }
  }
  return std::nullopt;
}

// A rollback may have taken millions of the slots back, so one call looks at only a few.
std::optional<SlotId> TierIndex::TakeRetired() {
  constexpr int kMostLooks = 1024;
  if (retired_versions_.empty()) return std::nullopt;
  for (int looks = 0; looks < kMostLooks && !retired_.empty(); ++looks) {
    const SlotId slot = retired_.Take();
    if (listed(slot) && leases(slot) == 0 && retired_versions_.contains(standing(slot).version))
      return slot;
  }
  return std::nullopt;
}

std::optional<SlotId> TierIndex::TakeOldest(std::optional<size_t> preferred, bool only_spare) {
  while (const std::optional<SlotId> victim = order_.Oldest(preferred, only_spare)) {
    order_.Remove(*victim);
    if (leases(*victim) == 0) return victim;  // Release puts any other back.
  }
  return std::nullopt;
}

bool TierIndex::Publish(const Lease& lease, const BlockInfo& info, Standing standing) {
  Slot& slot = slots_[Index(lease.slot())];
  slot.info = info;
  SetStanding(lease.slot(), standing);
  slot.listed = listed_.insert(lease.slot()).second;
  if (!slot.listed) return false;
  ++blocks_by_owner_[OwnerBucket(info.owner)];
  Renew(lease.slot());
  return true;
}

void TierIndex::Touch(SlotId slot, Use use) {
  if (!listed(slot)) return;
  SetStanding(slot, standing(slot).After(use));
  Renew(slot);
}

void TierIndex::Renew(SlotId slot) {
  order_.Renew(slot, standing(slot).spare ? EvictionOrder::kSpareRank
                                          : policy_.Rank(info(slot), standing(slot).reused));
}

void TierIndex::Expire(SlotId slot) {
  if (listed(slot)) order_.Expire(slot);
}

void TierIndex::Retire(SlotId slot, VersionTag version) {
  if (!listed(slot) || standing(slot).version != version) return;
  retired_versions_.insert(version);
  retired_.Add(slot);
}

void TierIndex::Drop(SlotId slot) {
  if (!listed(slot)) return;
  listed_.erase(slot);
  --blocks_by_owner_[OwnerBucket(info(slot).owner)];
  order_.Remove(slot);
  slots_[Index(slot)].listed = false;
  if (leases(slot) == 0) Vacate(slot);
}

void TierIndex::Release(SlotId slot) {
  if (--slots_[Index(slot)].leases > 0) return;
  --leased_;
  ++releases_;
  if (!listed(slot)) {
    Vacate(slot);
  } else if (!retains_) {
    Drop(slot);
  } else if (!order_.contains(slot)) {
    order_.Restore(slot);
  }
}

void TierIndex::Vacate(SlotId slot) {
  SetStanding(slot, {});
  if (slots_[Index(slot)].in_vacant) return;
  slots_[Index(slot)].in_vacant = true;
  vacant_[order_.ZoneOf(slot)].push_back(slot);
}

}  // namespace reckv
