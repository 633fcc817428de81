#include "runtime/tiers.h"

#include <algorithm>
#include <bit>
#include <filesystem>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/status.h"
#include "base/units.h"
#include "runtime/block_geometry.h"
#include "runtime/ssd_recovery.h"

namespace reckv {
namespace {

// Enough to keep a fast disk busy when the host tier is off.
constexpr uint64_t kStagingBytes = 64 * kMiB;
constexpr uint64_t kMinStagingSlots = 4;
constexpr uint64_t kMaxStagingSlots = 512;

// Memory that is not there for the sizes given is a mistake in the options.
Status BlameOption(const char* name, double gib, const Status& status) {
  if (status.code() != StatusCode::kResourceExhausted) return status;
  return InvalidArgument("%s is %g: %s; lower it", name, gib, status.message());
}

Result<uint32_t> SlotsIn(const char* name, double gib, uint64_t slot_bytes, uint64_t at_least) {
  const uint64_t slots = FromGiB(gib) / slot_bytes;
  if (slots < at_least) {
    return InvalidArgument("%s is %g, too small for one block; give at least %.3g", name, gib,
                           1.01 * ToGiB(slot_bytes));
  }
  if (slots > kMaxSlots) {
    return InvalidArgument("%s is %g, which is over %d blocks; lower it or raise page_size", name,
                           gib, kMaxSlots);
  }
  return static_cast<uint32_t>(slots);
}

}  // namespace

struct Tiers::Sizes {
  uint32_t gpu_pages = 0;
  uint32_t host_slots = 0;
  bool host_retains = true;
  std::vector<std::filesystem::path> folders;
  uint32_t slots_per_folder = 0;
};

Result<Tiers::Sizes> Tiers::FitSizes(const Options& options, const PoolShape& shape,
                                     const ImageLayout& image) {
  Sizes sizes;
  const uint64_t page_bytes = shape.page_layer_bytes() * shape.layout.num_layers;
  RECKV_ASSIGN_OR_RETURN(sizes.gpu_pages,
                         SlotsIn("gpu_cache_gb", options.gpu_cache_gb, page_bytes, 1));
  RECKV_ASSIGN_OR_RETURN(sizes.host_slots,
                         SlotsIn("cpu_cache_gb", options.cpu_cache_gb, image.image_bytes(), 0));
  sizes.host_retains = sizes.host_slots > 0;
  if (!sizes.host_retains && (options.ssd_cache_gb > 0 || !options.remote_url.empty())) {
    sizes.host_slots =
        std::clamp(kStagingBytes / image.image_bytes(), kMinStagingSlots, kMaxStagingSlots);
  }
  if (options.ssd_cache_gb == 0) return sizes;

  for (absl::string_view folder :
       absl::StrSplit(options.ssd_cache_dir, ';', absl::SkipWhitespace())) {
    sizes.folders.emplace_back(std::string(absl::StripAsciiWhitespace(folder)));
  }
  RECKV_ASSIGN_OR_RETURN(
      sizes.slots_per_folder,
      SlotsIn("ssd_cache_gb", options.ssd_cache_gb, image.image_bytes() * sizes.folders.size(), 1));
  const uint64_t index_bytes =
      TierIndex::kBytesPerSlot * sizes.slots_per_folder * sizes.folders.size();
  if (const uint64_t available = AvailableMemoryBytes(); index_bytes > available) {
    return InvalidArgument(
        "ssd_cache_gb is %g, whose index needs %.2f GiB of memory, but %.2f GiB is available; "
        "lower it",
        options.ssd_cache_gb, ToGiB(index_bytes), ToGiB(available));
  }
  return sizes;
}

Result<std::unique_ptr<Tiers>> Tiers::Open(const Options& options, const KvLayout& layout,
                                           const Platform& platform) {
  RECKV_ASSIGN_OR_RETURN(PoolShape shape, ShapeOf(options, layout));
  Geometry geometry = GeometryOf(shape);
  RECKV_ASSIGN_OR_RETURN(const Sizes sizes, FitSizes(options, shape, geometry.image));
  shape.pages = static_cast<int32_t>(sizes.gpu_pages);

  Result<Arena> host = Arena::Map(sizes.host_slots * geometry.image.image_bytes());
  if (!host.ok()) return BlameOption("cpu_cache_gb", options.cpu_cache_gb, host.status());
  const EvictionPolicy policy(options.eviction, int64_t{layout.num_heads} * layout.head_dim);
  std::unique_ptr<Tiers> tiers(new Tiers(*platform.scheduler, std::move(shape), std::move(geometry),
                                         sizes, *std::move(host), policy));
  tiers->stats.device = platform.device_name;
  RECKV_RETURN_IF_ERROR(
      BlameOption("gpu_cache_gb", options.gpu_cache_gb, tiers->OpenGpus(platform, policy)));
  if (!options.remote_url.empty()) RECKV_RETURN_IF_ERROR(tiers->OpenRemote(options, platform));
  RECKV_RETURN_IF_ERROR(tiers->OpenSsds(sizes, platform, policy));
  RECKV_RETURN_IF_ERROR(RecoverSsdTier(options.prefix_cache_min_tokens, *tiers));
  return tiers;
}

Tiers::Tiers(Scheduler& scheduler, PoolShape pool_shape, Geometry image_geometry,
             const Sizes& sizes, Arena host_memory, EvictionPolicy policy)
    : clock(scheduler),
      shape(std::move(pool_shape)),
      geometry(std::move(image_geometry)),
      host(std::move(host_memory), sizes.host_slots, policy, sizes.host_retains) {}

// Neither CUDA nor io_uring takes a large pool in one piece, or a transfer that spans two.
std::vector<std::span<std::byte>> Tiers::HostPieces() const {
  const size_t piece_bytes = kGiB / image().image_bytes() * image().image_bytes();
  std::vector<std::span<std::byte>> pieces;
  for (size_t offset = 0; offset < host.memory.size(); offset += piece_bytes) {
    pieces.emplace_back(host.memory.data() + offset,
                        std::min(piece_bytes, host.memory.size() - offset));
  }
  return pieces;
}

Status Tiers::OpenGpus(const Platform& platform, EvictionPolicy policy) {
  RECKV_ASSIGN_OR_RETURN(Devices devices, platform.open_devices(shape));
  for (std::unique_ptr<Device>& device : devices) gpus.emplace_back(std::move(device), policy);
  for (std::span<std::byte> piece : HostPieces()) {
    if (const Status pinned = gpus.front().device->PinHost(piece); !pinned.ok()) {
      return Unavailable("cannot pin the host tier: %s; lower cpu_cache_gb", pinned.message());
    }
  }
  return {};
}

Status Tiers::OpenRemote(const Options& options, const Platform& platform) {
  const RemoteSetup setup = {
      .url = options.remote_url,
      .cache_namespace = options.cache_namespace,
      .expiry = std::chrono::seconds(options.remote_ttl_s),
      .timeout = std::max(std::chrono::milliseconds(options.load_timeout_ms), kMinPatience),
      .doorbell = platform.scheduler->doorbell()};
  RECKV_ASSIGN_OR_RETURN(std::unique_ptr<RemoteStore> store, platform.open_remote_store(setup));
  // Room for every block in memory, and for as many again that are being asked about.
  const uint64_t entries = 2 * (gpus.size() * shape.pages + host.index.capacity());
  remote = std::make_unique<RemoteTier>(std::move(store), setup.expiry, image(),
                                        std::min<uint64_t>(entries, kMaxSlots), clock, stats);
  return {};
}

Status Tiers::OpenSsds(const Sizes& sizes, const Platform& platform, EvictionPolicy policy) {
  const IoEngineSetup setup = {.doorbell = platform.scheduler->doorbell(), .buffers = HostPieces()};
  stats.io_engine = "none";
  stats.direct_io = stats.registered_buffers = !sizes.folders.empty();
  for (const std::filesystem::path& folder : sizes.folders) {
    RECKV_ASSIGN_OR_RETURN(std::unique_ptr<IoEngine> engine, platform.open_io_engine(setup));
    Result<SsdFiles> files = SsdFiles::Open(folder, geometry, sizes.slots_per_folder);
    if (!files.ok()) {
      // One dead disk of several must not keep a server from starting; a wrong option must.
      const bool dead_disk = files.status().code() == StatusCode::kUnavailable;
      if (!dead_disk || ++unopened_folders == sizes.folders.size()) return files.status();
      LogWarning("%s; going on without that folder", files.status().message());
      continue;
    }
    stats.io_engine = engine->name();
    stats.direct_io &= files->direct_io();
    stats.registered_buffers &= engine->has_registered_buffers();
    ssds.emplace_back(BlockStore(*std::move(files), std::move(engine)), sizes.slots_per_folder,
                      policy);
  }
  return {};
}

std::optional<SsdSlot> Tiers::FindOnSsd(const BlockKey& key) const {
  for (size_t folder = 0; folder < ssds.size(); ++folder) {
    if (!ssds[folder].health.in_service()) continue;
    if (const auto slot = ssds[folder].index.Find(key)) return SsdSlot{folder, *slot};
  }
  return std::nullopt;
}

std::optional<UserId> Tiers::OwnerOf(const BlockKey& key, size_t gpu) const {
  if (const auto page = gpus[gpu].index.Find(key)) return gpus[gpu].index.info(*page).owner;
  if (const auto page = FindOnHost(key)) return host.index.info(*page).owner;
  if (const auto block = FindOnSsd(key)) return ssds[block->folder].index.info(block->slot).owner;
  if (const auto entry = remote ? remote->index().Find(key) : std::nullopt) {
    return remote->index().info(*entry).owner;
  }
  return std::nullopt;
}

bool Tiers::AnySsdInService() const {
  return std::ranges::any_of(ssds, &FolderHealth::in_service, &SsdTier::health);
}

size_t Tiers::SsdFoldersDown() const {
  return unopened_folders + ssds.size() -
         std::ranges::count_if(ssds, &FolderHealth::in_service, &SsdTier::health);
}

uint64_t Tiers::Releases() const {
  uint64_t releases = host.index.releases();
  for (const SsdTier& ssd : ssds) releases += ssd.index.releases();
  return releases;
}

CacheStats Tiers::Snapshot() const {
  CacheStats snapshot = stats;
  const auto add = [&](const TierIndex& index, uint64_t BlockCounts::*tier) {
    snapshot.pinned_blocks += index.leased();
    if (!index.retains()) return;
    snapshot.blocks.*tier += index.blocks();
    snapshot.capacity_blocks.*tier += index.capacity();
    snapshot.evicted_blocks.*tier += index.evictions();
  };
  for (const GpuTier& gpu : gpus) add(gpu.index, &BlockCounts::gpu);
  add(host.index, &BlockCounts::cpu);
  for (const SsdTier& ssd : ssds) add(ssd.index, &BlockCounts::ssd);
  snapshot.block_bytes = {.gpu = shape.page_layer_bytes() * shape.layout.num_layers,
                          .cpu = image().image_bytes(),
                          .ssd = image().image_bytes(),
                          .remote = image().image_bytes()};
  snapshot.bytes_loaded_from.gpu = stats.peer_blocks * snapshot.block_bytes.gpu;
  snapshot.ssd_folders_down = SsdFoldersDown();
  if (remote) snapshot.remote_servers_down = remote->store().nodes_down();
  return snapshot;
}

void Tiers::Drop(Tier tier, std::optional<UserId> owner) {
  switch (tier) {
    case Tier::kGpu:
      for (GpuTier& gpu : gpus) gpu.index.DropAll(owner);
      break;
    case Tier::kCpu:
      host.index.DropAll(owner);
      break;
    case Tier::kSsd:
      for (SsdTier& ssd : ssds) ssd.index.DropAll(owner);
      break;
  }
}

void Tiers::NoteIo(SsdTier& ssd, IoOp op, int error) {
  if (error == 0) return ssd.health.Succeeded(op);
  ++stats.io_errors;
  ssd.health.Failed(op, error == ETIMEDOUT ? "no answer" : ErrnoText(error), clock.Now());
}

void Tiers::NoteDeviceError(const Status& error) {
  // A broken device fails every copy; log ever more rarely.
  if (std::has_single_bit(++stats.device_errors)) {
    LogWarning("device error %d: %s", stats.device_errors, error.message());
  }
}

}  // namespace reckv
