// The memory and the indexes of a cache's tiers.
#pragma once

#include <cstdint>
#include <deque>
#include <filesystem>
#include <memory>
#include <optional>
#include <vector>

#include "runtime/context.h"
#include "runtime/index/pool_index.h"
#include "runtime/platform.h"
#include "runtime/tiers/lower_tier.h"
#include "storage/arena.h"

namespace reckv {

struct GpuTier {
  GpuTier(std::unique_ptr<Device> opened, const PoolShape& shape, EvictionPolicy policy)
      : device(std::move(opened)), index(shape.pages, policy) {
    if (shape.stores_inputs())
      inputs.emplace(shape.input_slots(), EvictionPolicy(Eviction::kLru, 1));
  }

  // What write-backs copy from.
  PoolIndex& outbox() { return inputs ? *inputs : index; }

  std::unique_ptr<Device> device;
  PoolIndex index;
  std::optional<PoolIndex> inputs;  // Under an inputs codec: those of the newest computed blocks.
};

// Each slot holds the same image as a lower tier does, so a read lands where the device copies
// from.
class HostTier {
 public:
  // An image gets its header and checksums once, before the first write that sends it below.
  enum class Seal : uint8_t { kNone, kUnderWay, kDone };

  HostTier(Arena memory, const ImageLayout& image, EvictionPolicy policy, bool retains)
      : index(memory.size() / image.image_bytes(), policy, retains),
        memory_(std::move(memory)),
        image_(image),
        seals_(index.capacity()) {}

  std::byte* ImageOf(const Lease& page) const {
    return memory_.data() + Index(page.slot()) * image_.image_bytes();
  }
  HostCopy LayerCopy(const Lease& gpu_page, const Lease& page, int layer) const {
    return {PageOf(gpu_page), layer, ImageOf(page) + image_.LayerOffset(layer)};
  }
  Seal& SealOf(const Lease& page) { return seals_[Index(page.slot())]; }
  // Neither CUDA nor io_uring takes a large pool in one piece, or a transfer that spans two.
  std::vector<std::span<std::byte>> Pieces() const;

  // Staging space is never a source.
  std::optional<SlotId> Find(const BlockKey& key) const {
    return index.retains() ? index.Find(key) : std::nullopt;
  }
  // Lists a page that has just been filled.
  bool Publish(const Lease& page, const BlockInfo& info, bool reused) {
    SealOf(page) = Seal::kNone;
    return index.Publish(page, info, reused);
  }

  TierIndex index;

 private:
  Arena memory_;
  const ImageLayout image_;
  std::vector<Seal> seals_;
};

class Tiers {
 public:
  // Reserves all memory and disk space, and recovers what the lower tiers hold.
  static Result<std::unique_ptr<Tiers>> Open(Context& context, const Platform& platform);

  bool IsOnAnyGpu(const BlockKey& key) const;
  // The first lower tier that has the block. Shared ones count only if they have just been asked.
  std::optional<Location> FindBelow(const BlockKey& key, bool asked) const;
  // The place of a link's tier in `lower`.
  size_t RankOf(const Link& link) const;
  bool HasSharedTier() const;
  bool HasPendingIo() const;
  // Changes whenever a slot that a transfer could use comes free.
  uint64_t Releases() const;
  // Fills in the tiers' occupancy and health.
  void AddStats(CacheStats& stats) const;

  // Devices and lower tiers have the host's memory registered, so it is declared before them.
  HostTier host;
  std::deque<GpuTier> gpus;
  std::vector<std::unique_ptr<LowerTier>> lower;  // Nearest first.
  // Those of ssd_cache_dir, even if the SSD tier is off, and wherever the process moves later.
  std::vector<std::filesystem::path> named_folders;

 private:
  Tiers(Arena memory, const ImageLayout& image, EvictionPolicy policy, bool retains)
      : host(std::move(memory), image, policy, retains) {}
};

}  // namespace reckv
