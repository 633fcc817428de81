#include "runtime/tiers/tiers.h"

#include <algorithm>
#include <utility>

#include "base/config/folders.h"
#include "base/status.h"
#include "base/units.h"
#include "runtime/index/block_geometry.h"

namespace reckv {
namespace {

// Enough to keep a fast disk busy when the host tier is off.
constexpr uint64_t kStagingBytes = 64 * kMiB;
constexpr uint64_t kMinStagingSlots = 4;
constexpr uint64_t kMaxStagingSlots = 512;

// Nearest first. A new kind of tier needs one line here.
std::vector<OpenLowerTier> LowerTiersOf(const Options& options, const Platform& platform) {
  std::vector<OpenLowerTier> tiers;
  if (options.ssd_cache_gb > 0) tiers.emplace_back(OpenSsdTier);
  if (!options.remote_url.empty()) tiers.emplace_back(OpenRemoteTier);
  tiers.insert(tiers.end(), platform.extra_tiers.begin(), platform.extra_tiers.end());
  return tiers;
}

// Memory that is not there for the sizes given is a mistake in the options.
Status BlameOption(const char* name, double gib, const Status& status) {
  if (status.code() != StatusCode::kResourceExhausted) return status;
  return InvalidArgument("%s is %g: %s; lower it", name, gib, status.message());
}

std::vector<uint32_t> EndsOf(std::span<const HostZone> zones) {
  std::vector<uint32_t> ends(zones.size());
  std::ranges::transform(zones, ends.begin(), &HostZone::end_slot);
  return ends;
}

Result<Arena> MapZones(std::span<const HostZone> zones, uint64_t image_bytes) {
  return Arena::MapForBlocks(zones.back().end_slot * image_bytes, [&](std::span<std::byte> memory) {
    for (uint64_t begin = 0; const HostZone& zone : zones) {
      const uint64_t end = zone.end_slot * image_bytes;
      PreferNode(memory.subspan(begin, end - begin), zone.node);
      begin = end;
    }
  });
}

}  // namespace

HostTier::HostTier(Arena memory, std::vector<HostZone> zones, const ImageLayout& image,
                   EvictionPolicy policy, bool retains)
    : index(EndsOf(zones), policy, retains),
      memory_(std::move(memory)),
      zones_(std::move(zones)),
      image_(image),
      seals_(index.capacity()) {}

std::optional<size_t> HostTier::ZoneNear(size_t gpu) const {
  for (size_t zone = 0; zone < zones_.size(); ++zone) {
    if ((zones_[zone].near_gpus >> gpu & 1) != 0) return zone;
  }
  return std::nullopt;
}

std::vector<std::span<std::byte>> HostTier::Pieces() const {
  const size_t piece_bytes = kGiB / image_.image_bytes() * image_.image_bytes();
  std::vector<std::span<std::byte>> pieces;
  for (size_t offset = 0; offset < memory_.size(); offset += piece_bytes) {
    pieces.emplace_back(memory_.data() + offset, std::min(piece_bytes, memory_.size() - offset));
  }
  return pieces;
}

Result<std::unique_ptr<Tiers>> Tiers::Open(Context& context, const Platform& platform) {
  const Options& options = context.options;
  const uint64_t image_bytes = context.image().image_bytes();
  const std::vector<OpenLowerTier> openers = LowerTiersOf(options, platform);
  RECKV_ASSIGN_OR_RETURN(uint64_t host_slots,
                         SlotsIn("cpu_cache_gb", options.cpu_cache_gb, image_bytes, 0));
  const bool host_retains = host_slots > 0;
  if (!host_retains && !openers.empty()) {
    host_slots = std::clamp(kStagingBytes / image_bytes, kMinStagingSlots, kMaxStagingSlots);
  }

  Result<Devices> devices = platform.open_devices(context.shape);
  if (!devices.ok()) return BlameOption("gpu_cache_gb", options.gpu_cache_gb, devices.status());
  if (devices->size() > kMaxGpus)
    return InvalidArgument("device names %d GPUs; give at most %d", devices->size(), kMaxGpus);
  std::vector<int> gpu_nodes(devices->size());
  std::ranges::transform(*devices, gpu_nodes.begin(), &Device::numa_node);
  const std::vector<HostZone> zones =
      platform.topology.SplitHost(gpu_nodes, static_cast<uint32_t>(host_slots));
  Result<Arena> memory = MapZones(zones, image_bytes);
  if (!memory.ok()) return BlameOption("cpu_cache_gb", options.cpu_cache_gb, memory.status());
  const KvLayout& layout = context.shape.layout;
  const EvictionPolicy policy(options.eviction, int64_t{layout.num_heads} * layout.head_dim);
  std::unique_ptr<Tiers> tiers(
      new Tiers{.host = {*std::move(memory), zones, context.image(), policy, host_retains}});

  RECKV_ASSIGN_OR_RETURN(const std::string folders, ExpandFolders(options.ssd_cache_dir));
  for (const std::string& folder : SplitFolders(folders)) {
    std::error_code error;
    tiers->named_folders.push_back(std::filesystem::absolute(folder, error));
    if (error) return FileError("find", folder, error.value());
  }

  for (std::unique_ptr<Device>& device : *devices)
    tiers->gpus.emplace_back(std::move(device), context.shape, policy);
  const LowerTierSetup setup = {context,
                                platform,
                                policy,
                                tiers->host.Pieces(),
                                tiers->gpus.size() * context.shape.pages + host_slots,
                                tiers->named_folders};
  for (const std::span<std::byte> piece : setup.host_memory) {
    if (const Status pinned = tiers->gpus.front().device->PinHost(piece); !pinned.ok()) {
      return Unavailable("cannot pin the host tier: %s; lower cpu_cache_gb", pinned.message());
    }
  }

  // Farthest first, so that a wrong password is refused before any folder is changed.
  for (auto open = openers.rbegin(); open != openers.rend(); ++open) {
    RECKV_ASSIGN_OR_RETURN(std::unique_ptr<LowerTier> tier, (*open)(setup));
    tiers->lower.insert(tiers->lower.begin(), std::move(tier));
  }

  for (GpuTier& gpu : tiers->gpus) tiers->local.push_back(&gpu.index);
  if (host_retains) tiers->local.push_back(&tiers->host.index);
  for (const std::unique_ptr<LowerTier>& tier : tiers->lower) {
    if (tier->traits().shared) continue;
    for (Link& link : tier->links()) {
      tiers->local.push_back(&link.index);
      tiers->recovered_blocks |= link.index.blocks() > 0;
    }
  }
  return tiers;
}

bool Tiers::IsOnAnyGpu(const BlockKey& key) const {
  return std::ranges::any_of(
      gpus, [&](const GpuTier& gpu) RECKV_NEEDS_LOCK { return gpu.index.Find(key).has_value(); });
}

std::optional<Location> Tiers::FindBelow(const BlockKey& key, bool asked,
                                         const BlockInfo* former) const {
  for (const auto& tier : lower) {
    if (tier->traits().shared && !asked) continue;
    if (const std::optional<Location> found = tier->Find(key)) return found;
    if (former == nullptr) continue;
    if (const std::optional<Location> found = tier->Find(former->key)) return found;
  }
  return std::nullopt;
}

size_t Tiers::RankOf(const Link& link) const {
  return std::ranges::find(lower, &link.tier, &std::unique_ptr<LowerTier>::get) - lower.begin();
}

bool Tiers::HasSharedTier() const {
  return std::ranges::any_of(lower, [](const auto& tier) { return tier->traits().shared; });
}

bool Tiers::HasPendingIo() const { return std::ranges::any_of(lower, &LowerTier::HasPendingIo); }

uint64_t Tiers::Releases() const {
  uint64_t releases = host.index.releases();
  for (const auto& tier : lower) {
    for (const Link& link : tier->links()) releases += link.index.releases();
  }
  return releases;
}

void Tiers::Retire(Context& context, VersionTag version) {
  retired.insert(version);
  for (TierIndex* const index : local) {
    context.ForEachSlot(*index, [&](SlotId slot) { index->Retire(slot, version); });
    if (!retired.contains(version)) return index->Unretire(version);  // It was used meanwhile.
  }
}

void Tiers::Unretire(VersionTag version) {
  if (retired.erase(version) == 0) return;
  for (TierIndex* const index : local) index->Unretire(version);
}

void Tiers::AddStats(CacheStats& stats) const {
  const auto add = [&](const TierIndex& index, uint64_t BlockCounts::*tier) {
    stats.pinned_blocks += index.leased();
    if (!index.retains()) return;
    stats.blocks.*tier += index.blocks();
    stats.capacity_blocks.*tier += index.capacity();
    stats.evicted_blocks.*tier += index.evictions();
  };
  for (const GpuTier& gpu : gpus) {
    add(gpu.index, &BlockCounts::gpu);
    if (gpu.inputs) stats.pinned_blocks += gpu.inputs->leased();
  }
  add(host.index, &BlockCounts::cpu);
  for (const auto& tier : lower) {
    tier->AddStats(stats);
    if (tier->traits().source != Source::kSsd) continue;
    for (const Link& link : tier->links()) add(link.index, &BlockCounts::ssd);
  }
}

}  // namespace reckv
