// The memory, files and indexes of a cache's tiers. Used under the cache's lock.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "reckv/options.h"
#include "reckv/stats.h"
#include "runtime/device.h"
#include "runtime/folder_health.h"
#include "runtime/platform.h"
#include "runtime/remote_tier.h"
#include "runtime/tier_index.h"
#include "storage/arena.h"
#include "storage/block_store.h"

namespace reckv {

// However impatient steps are, a disk or a server that answers within this is not failing.
inline constexpr std::chrono::milliseconds kMinPatience{100};

// Whether the block in a gpu page has been seen below, which decides if it is written back.
enum class PageOrigin : uint8_t {
  kComputed,  // Not yet.
  kCopied,    // It has been written back, or it was loaded.
  kDecoded,   // It came through a codec, and encoding it again would add to its error.
};

struct GpuTier {
  GpuTier(std::unique_ptr<Device> opened, EvictionPolicy policy)
      : device(std::move(opened)), index(device->pool().pages, policy), origins(index.capacity()) {}

  std::unique_ptr<Device> device;
  TierIndex index;  // A slot is a page.
  std::vector<PageOrigin> origins;
};

inline int32_t PageOf(const Lease& lease) { return static_cast<int32_t>(Index(lease.slot())); }

struct HostTier {
  HostTier(Arena arena, uint32_t slots, EvictionPolicy policy, bool retains)
      : memory(std::move(arena)), index(slots, policy, retains), sealed_(slots) {}

  // Lists a page that has just been filled.
  bool Publish(const Lease& page, const BlockInfo& info, bool reused) {
    sealed_[Index(page.slot())] = 0;
    return index.Publish(page, info, reused);
  }
  // True for the first writer of a page, which must seal it in this turn. Sealing it again would
  // change bytes under that writer's I/O.
  bool TakeSealing(const Lease& page) { return std::exchange(sealed_[Index(page.slot())], 1) == 0; }

  Arena memory;  // One image for each slot.
  TierIndex index;

 private:
  std::vector<uint8_t> sealed_;
};

// One folder of the SSD tier.
struct SsdTier {
  SsdTier(BlockStore opened, uint32_t slots, EvictionPolicy policy)
      : store(std::move(opened)),
        index(slots, policy),
        states(slots),
        health(store.files().folder().string()) {}

  BlockStore store;  // Only the transfer thread touches its queue.
  TierIndex index;
  // What each slot's bytes are. Where they have an owner, listed or not, index.info() names them.
  std::vector<SlotState> states;
  FolderHealth health;
};

struct SsdSlot {
  size_t folder;
  SlotId slot;
};

class Tiers {
 public:
  // Checks the sizes, reserves all memory and disk space, and recovers what the folders hold.
  static Result<std::unique_ptr<Tiers>> Open(const Options& options, const KvLayout& layout,
                                             const Platform& platform);

  const ImageLayout& image() const { return geometry.image; }
  std::byte* HostImage(const Lease& lease) const {
    return host.memory.data() + Index(lease.slot()) * image().image_bytes();
  }
  HostCopy LayerCopy(const Lease& gpu_page, const Lease& host_page, int layer) const {
    return {PageOf(gpu_page), layer, HostImage(host_page) + image().LayerOffset(layer)};
  }

  // Staging space is never a source.
  std::optional<SlotId> FindOnHost(const BlockKey& key) const {
    return host.index.retains() ? host.index.Find(key) : std::nullopt;
  }
  // Looks only in folders that are in service.
  std::optional<SsdSlot> FindOnSsd(const BlockKey& key) const;
  // Who wrote the nearest copy, as seen from one device.
  std::optional<UserId> OwnerOf(const BlockKey& key, size_t gpu) const;
  bool AnySsdInService() const;
  size_t SsdFoldersDown() const;
  // Changes whenever a slot that a transfer could use comes free.
  uint64_t Releases() const;
  // The counters, with the tiers' occupancy filled in.
  CacheStats Snapshot() const;

  // Unlists what `owner` wrote, or everything, in one tier.
  void Drop(Tier tier, std::optional<UserId> owner);

  // Counts a transfer that ended, or with ETIMEDOUT one that should have, for or against a folder.
  void NoteIo(SsdTier& ssd, IoOp op, int error);
  void NoteDeviceError(const Status& error);

  Scheduler& clock;
  const PoolShape shape;
  const Geometry geometry;
  // Devices and I/O engines have the host's memory registered, so it is declared before them.
  HostTier host;
  std::deque<GpuTier> gpus;
  std::deque<SsdTier> ssds;
  size_t unopened_folders = 0;
  uint64_t last_sequence = 0;
  CacheStats stats;
  std::unique_ptr<RemoteTier> remote;  // Null without one.

 private:
  struct Sizes;
  Tiers(Scheduler& scheduler, PoolShape pool_shape, Geometry image_geometry, const Sizes& sizes,
        Arena host_memory, EvictionPolicy policy);

  static Result<Sizes> FitSizes(const Options& options, const PoolShape& shape,
                                const ImageLayout& image);
  std::vector<std::span<std::byte>> HostPieces() const;
  Status OpenRemote(const Options& options, const Platform& platform);
  Status OpenGpus(const Platform& platform, EvictionPolicy policy);
  Status OpenSsds(const Sizes& sizes, const Platform& platform, EvictionPolicy policy);
};

}  // namespace reckv
