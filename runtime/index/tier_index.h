// Which block is in which slot of one tier, who holds it, and what goes next. It moves no bytes.
// Not thread-safe, and neither are its leases: a cache uses both only under its lock.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "reckv/types.h"
#include "runtime/index/eviction_order.h"
#include "runtime/index/eviction_policy.h"
#include "runtime/index/slot_set.h"
#include "runtime/index/standing.h"
#include "storage/block_image.h"

namespace reckv {

class TierIndex;

// Keeps a slot from being reused. The block in it may still be dropped from the index.
class Lease {
 public:
  Lease() = default;
  Lease(Lease&& other) noexcept : tier_(std::exchange(other.tier_, nullptr)), slot_(other.slot_) {}
  Lease& operator=(Lease other) noexcept {
    std::swap(tier_, other.tier_);
    std::swap(slot_, other.slot_);
    return *this;
  }
  inline ~Lease();

  explicit operator bool() const { return tier_ != nullptr; }
  SlotId slot() const { return slot_; }
  inline Lease Share() const;
  // Whether lookups still find this slot.
  inline bool listed() const;
  inline const BlockInfo& info() const;
  inline Standing standing() const;

 private:
  friend class TierIndex;
  Lease(TierIndex* tier, SlotId slot) : tier_(tier), slot_(slot) {}

  TierIndex* tier_ = nullptr;
  SlotId slot_{};
};

class TierIndex {
 public:
  // What one slot costs in memory, at most.
  static constexpr size_t kBytesPerSlot = 80;

  // Without `retains`, the tier is staging space: a block leaves it with its last lease.
  TierIndex(uint32_t capacity, EvictionPolicy policy, bool retains = true)
      : TierIndex(std::span(&capacity, 1), policy, retains) {}
  // A tier of several zones, each of which ends before its entry of `zone_ends`.
  TierIndex(std::span<const uint32_t> zone_ends, EvictionPolicy policy, bool retains);
  TierIndex(const TierIndex&) = delete;
  TierIndex& operator=(const TierIndex&) = delete;

  uint32_t capacity() const { return static_cast<uint32_t>(slots_.size()); }
  // Spare blocks that hold more slots than this are the first to be evicted.
  uint32_t spare_share() const { return capacity() / 4; }
  bool retains() const { return retains_; }
  uint32_t blocks() const { return static_cast<uint32_t>(listed_.size()); }
  uint32_t leased() const { return leased_; }
  // How many times in a row Allocate would succeed.
  uint32_t available() const { return capacity() - leased_; }
  uint64_t evictions() const { return evictions_; }
  // How often a slot has lost its last lease.
  uint64_t releases() const { return releases_; }

  // A history's blocks are mostly neighbours, and are looked for in order. So the slot after the
  // last one found is tried first, which spares two reads from anywhere in memory.
  [[gnu::always_inline]] std::optional<SlotId> Find(const BlockKey& key) const {
    const bool guessed = next_guess_ < capacity() && slots_[next_guess_].info.key == key &&
                         slots_[next_guess_].listed;
    if (!guessed && !AimAt(key)) return std::nullopt;
    return SlotId{next_guess_++};
  }
  // False only if no listed block is `owner`'s.
  bool MayListBlocksOf(UserId owner) const { return blocks_by_owner_[OwnerBucket(owner)] > 0; }
  // Starts fetching the memory that Find(key) will read.
  void PrefetchFind(const BlockKey& key) const { listed_.prefetch(key); }
  // The same for finding and touching a history's blocks, as far as they follow its first.
  void PrefetchRun(std::span<const BlockInfo> blocks) const;

  // Up to `count` of the listed slots: those that are next in line for eviction.
  std::vector<SlotId> SomeListed(size_t count) const { return order_.SomeOld(count); }

  bool listed(SlotId slot) const { return slots_[Index(slot)].listed; }
  uint32_t leases(SlotId slot) const { return slots_[Index(slot)].leases; }
  // The block last published in the slot, also after it has been dropped.
  const BlockInfo& info(SlotId slot) const { return slots_[Index(slot)].info; }
  Standing standing(SlotId slot) const { return slots_[Index(slot)].standing; }
  // Says whose bytes a slot that is not listed holds.
  void SetInfo(SlotId slot, const BlockInfo& info) { slots_[Index(slot)].info = info; }

  // Holds any slot, with or without a block.
  Lease Acquire(SlotId slot) {
    if (slots_[Index(slot)].leases++ == 0) ++leased_;
    return {this, slot};
  }
  // A slot to fill, with a `spare` block or another. Empty if every slot is leased. The choice is,
  // in order: a vacant one, a retired block's, a spare block's if those would have over a quarter
  // of the tier, and the policy's victim. The last two are in the `preferred` zone, unless another
  // has one twice as old. The `wished` slot is taken if it is vacant, or in place of the policy's
  // victim if it is nearly as old.
  Lease Allocate(std::optional<size_t> preferred = std::nullopt, bool spare = false,
                 std::optional<SlotId> wished = std::nullopt);
  // Lists a filled slot, unless another already holds that block: the first one wins.
  bool Publish(const Lease& lease, const BlockInfo& info, Standing standing = {});
  // Notes a hit.
  void Touch(SlotId slot, Use use = Use::kRequest);
  // Makes a block the policy's next victim, unless it is hit first.
  void Expire(SlotId slot);
  // If the slot holds a block of `version`, has it evicted first. It keeps its place in the
  // policy's order, so Unretire, which covers the whole version, loses nothing.
  void Retire(SlotId slot, VersionTag version);
  void Unretire(VersionTag version) { retired_versions_.erase(version); }
  // Lookups miss from now on; the slot is vacant once its leases have ended.
  void Drop(SlotId slot);

 protected:
  // Makes MayListBlocksOf selective, at 4 bytes a slot. Call it while the tier is empty.
  void CountByOwner() { blocks_by_owner_.resize(capacity() + 1); }

 private:
  friend class Lease;

  struct Slot {
    BlockInfo info;
    uint32_t leases : 30 = 0;
    bool listed : 1 = false;
    bool in_vacant : 1 = false;
    Standing standing;
  };
  static_assert(sizeof(Slot) == 48, "kBytesPerSlot counts on this");

  // The set holds only slot numbers, and finds them by the keys in their slots.
  struct ByKey {
    using is_transparent = void;
    const BlockKey& Key(SlotId slot) const { return slots[Index(slot)].info.key; }
    static const BlockKey& Key(const BlockKey& key) { return key; }
    size_t operator()(const auto& one) const { return Key(one).low; }
    bool operator()(const auto& one, const auto& other) const { return Key(one) == Key(other); }
    const Slot* slots = nullptr;
  };

  // Makes the block's slot the next guess, if it is listed.
  bool AimAt(const BlockKey& key) const;
  size_t OwnerBucket(UserId owner) const {
    const uint64_t hash = static_cast<uint64_t>(owner) * 0x9E3779B97F4A7C15 >> 32;
    return hash * blocks_by_owner_.size() >> 32;
  }
  // Each of these three takes the slot that it gives out of its list. Nobody holds that slot.
  std::optional<SlotId> TakeVacant(std::optional<size_t> preferred);
  std::optional<SlotId> TakeRetired();
  std::optional<SlotId> TakeOldest(std::optional<size_t> preferred, bool only_spare);
  void SetStanding(SlotId slot, Standing standing) {
    spare_ -= std::exchange(slots_[Index(slot)].standing, standing).spare ? 1 : 0;
    spare_ += standing.spare ? 1 : 0;
  }
  void Renew(SlotId slot);
  void Release(SlotId slot);
  void Vacate(SlotId slot);

  const EvictionPolicy policy_;
  const bool retains_;
  std::vector<Slot> slots_;
  absl::flat_hash_set<SlotId, ByKey, ByKey> listed_;
  std::vector<uint32_t> blocks_by_owner_ = {0};  // The number of listed blocks, by OwnerBucket.
  // The vacant slots of each zone. It may name slots that have been acquired since.
  std::vector<std::vector<SlotId>> vacant_;
  EvictionOrder order_;
  SlotSet retired_;  // A slot here counts only while its block is of one of `retired_versions_`.
  absl::flat_hash_set<VersionTag> retired_versions_;
  uint32_t spare_ = 0;  // The slots that hold a spare block, or are being filled with one.
  mutable uint32_t next_guess_ = 0;
  uint32_t leased_ = 0;
  uint64_t evictions_ = 0;
  uint64_t releases_ = 0;
};

Lease::~Lease() {
  if (tier_ != nullptr) tier_->Release(slot_);
}
Lease Lease::Share() const { return tier_->Acquire(slot_); }
bool Lease::listed() const { return tier_ != nullptr && tier_->listed(slot_); }
const BlockInfo& Lease::info() const { return tier_->info(slot_); }
Standing Lease::standing() const { return tier_->standing(slot_); }

}  // namespace reckv
