// The memory and the indexes of a cache's tiers.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <filesystem>
#include <memory>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "runtime/context.h"
#include "runtime/index/pool_index.h"
#include "runtime/tiers/lower_tier.h"
#include "storage/arena.h"

namespace reckv {

struct GpuTier {
  GpuTier(std::unique_ptr<Device> opened, const PoolShape& shape, EvictionPolicy policy)
      : device(std::move(opened)), index(shape.pages, policy) {
    if (shape.stores_inputs()) inputs.emplace(shape.input_slots(), EvictionPolicy());
  }

  // The index of the slots that write-backs copy from.
  PoolIndex& write_back_source() RECKV_NEEDS_LOCK { return inputs ? *inputs : index; }

  std::unique_ptr<Device> device;
  PoolIndex index ABSL_GUARDED_BY(cache_lock);
  // Under an inputs codec, the slots that hold the inputs of the newest computed blocks.
  std::optional<PoolIndex> inputs ABSL_GUARDED_BY(cache_lock);
};

// Each slot holds the same image as a lower tier does, so a read lands where the device copies
// from.
class HostTier {
 public:
  // An image gets its header and checksums once, before the first write that sends it below.
  enum class Seal : uint8_t { kNone, kUnderWay, kDone };

  HostTier(Arena memory, std::vector<HostZone> zones, const ImageLayout& image,
           EvictionPolicy policy, bool retains);

  // The zone that a device's blocks should go to, if it has one.
  std::optional<size_t> ZoneNear(size_t gpu) const;
  // A bit for each device on the slot's NUMA node.
  uint64_t GpusNear(SlotId slot) const {
    return std::ranges::upper_bound(zones_, Index(slot), {}, &HostZone::end_slot)->near_gpus;
  }

  std::byte* ImageOf(const Lease& page) const {
    return memory_.data() + Index(page.slot()) * image_.image_bytes();
  }
  HostCopy LayerCopy(const Lease& gpu_page, const Lease& page, int layer) const {
    return {PageOf(gpu_page), layer, ImageOf(page) + image_.LayerOffset(layer)};
  }
  Seal& SealOf(const Lease& page) RECKV_NEEDS_LOCK { return seals_[Index(page.slot())]; }
  // Neither CUDA nor io_uring takes a large pool in one piece, or a transfer that spans two.
  std::vector<std::span<std::byte>> Pieces() const;

  // Staging space is never a source.
  std::optional<SlotId> Find(const BlockKey& key) const RECKV_NEEDS_LOCK {
    if (!index.retains()) return std::nullopt;
    return index.Find(key);
  }
  // Lists a page that has just been filled.
  bool Publish(const Lease& page, const BlockInfo& info, Standing standing) RECKV_NEEDS_LOCK {
    SealOf(page) = Seal::kNone;
    return index.Publish(page, info, standing);
  }

  TierIndex index ABSL_GUARDED_BY(cache_lock);

 private:
  Arena memory_;
  const std::vector<HostZone> zones_;
  const ImageLayout image_;
  std::vector<Seal> seals_;
};

struct Tiers {
  // A set of devices is the bits of a word.
  static constexpr size_t kMaxGpus = 64;
  static_assert(kMaxGpus <= EvictionOrder::kMaxZones);

  // Reserves all memory and disk space, and recovers what the lower tiers hold.
  static Result<std::unique_ptr<Tiers>> Open(Context& context,
                                             const Platform& platform) RECKV_NEEDS_LOCK;

  bool IsOnAnyGpu(const BlockKey& key) const RECKV_NEEDS_LOCK;
  // The first lower tier that has the block, under `key` or its `former` one. Shared tiers count
  // only if they have just been asked.
  std::optional<Location> FindBelow(const BlockKey& key, bool asked,
                                    const BlockInfo* former = nullptr) const RECKV_NEEDS_LOCK;
  // The place of a link's tier in `lower`.
  size_t RankOf(const Link& link) const;
  bool HasSharedTier() const;
  bool HasPendingIo() const;
  // Changes whenever a slot that a transfer could use comes free.
  uint64_t Releases() const RECKV_NEEDS_LOCK;
  // Has the blocks of a version evicted first, or no longer.
  void Retire(Context& context, VersionTag version) RECKV_MAY_YIELD;
  void Unretire(VersionTag version) RECKV_NEEDS_LOCK;
  // Fills in the tiers' occupancy and health.
  void AddStats(CacheStats& stats) const RECKV_NEEDS_LOCK;

  // Devices and lower tiers have the host's memory registered, so it is declared before them.
  HostTier host;
  std::deque<GpuTier> gpus;
  std::vector<std::unique_ptr<LowerTier>> lower;  // The nearest tier comes first.
  // The folders of ssd_cache_dir as absolute paths, even if the SSD tier is off.
  std::vector<std::filesystem::path> named_folders;
  // The indexes of the blocks on this machine, nearest first. Staging space is not among them.
  std::vector<TierIndex*> local;
  bool recovered_blocks = false;  // A lower tier on this machine had blocks when it was opened.
  absl::flat_hash_set<VersionTag> retired ABSL_GUARDED_BY(cache_lock);
};

}  // namespace reckv
