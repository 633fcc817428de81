#include "benchmarks/sizing/dry_cache.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/units.h"
#include "benchmarks/common/tiers.h"
#include "runtime/index/block_geometry.h"

namespace reckv::bench {
namespace {

constexpr double kSsdLatencySeconds = 100e-6;
constexpr double kRemoteLatencySeconds = 200e-6;

uint32_t SlotsFor(uint64_t capacity, const DryCache::Config& config) {
  return static_cast<uint32_t>(std::min(capacity, config.slots_needed));
}

}  // namespace

DryCache::Config DryCache::Config::Of(const Options& options, const KvLayout& layout,
                                      const Costs& costs, uint64_t slots_needed) {
  const PoolShape page = ShapeWithPages(options, layout, /*pages=*/1);
  const ImageLayout image = GeometryOf(page).image;
  const uint64_t bytes = image.image_bytes();
  double ssd_bytes_per_s = costs.ssd_gb_per_s * kGiB;
  if (options.ssd_read_mb_per_s > 0)
    ssd_bytes_per_s = std::min(ssd_bytes_per_s, options.ssd_read_mb_per_s * kMiB);
  return {.capacity = {.gpu = FromGiB(options.gpu_cache_gb) / page.pool_bytes(),
                       .cpu = FromGiB(options.cpu_cache_gb) / bytes,
                       .ssd = FromGiB(options.ssd_cache_gb) / bytes},
          .slots_needed = slots_needed,
          .ssd_block_bytes = bytes,
          .eviction = {options.eviction, int64_t{layout.num_heads} * layout.head_dim},
          .links = {.bus = {0, ToGiB(bytes) / costs.bus_gb_per_s},
                    .tiers = {{kSsdLatencySeconds, static_cast<double>(bytes) / ssd_bytes_per_s,
                               LayersPerRead(kMinSsdReadBytes, image.layer_bytes())},
                              {kRemoteLatencySeconds, ToGiB(bytes) / costs.remote_gb_per_s,
                               LayersPerRead(kMinRemoteReadBytes, image.layer_bytes())}},
                    .layers = image.layers()},
          .codec = page.codec};
}

DryCache::DryCache(const Options& options, const Config& config)
    : policy_{options},
      links_(config.links),
      codec_(config.codec),
      placement_(config.capacity.cpu, config.capacity.gpu),
      kept_pages_(SlotsFor(config.capacity.gpu, config)),
      gpu_(SlotsFor(config.capacity.gpu + config.working_pages, config), config.eviction),
      host_(SlotsFor(config.capacity.cpu, config), config.eviction),
      ssd_(SlotsFor(config.capacity.ssd, config), config.eviction),
      remote_(SlotsFor(config.remote_blocks, config), EvictionPolicy()),
      admission_(options, config.ssd_block_bytes) {}

Sequence DryCache::Start(const KeyedHistory& history) {
  Sequence sequence = Sequence::After({}, history.user, history.tokens, policy_.options);
  sequence.window = history.window;
  routes_.assign(sequence.blocks, Route::kCompute);
  return sequence;
}

DryCache::Outcome DryCache::Project(const KeyedHistory& history, const ComputeCost& cost,
                                    Route route, size_t blocks) {
  Sequence sequence = Start(history);
  std::fill_n(routes_.begin(), blocks, route);
  KeepUsableMatches(policy_, history.user, sequence, routes_);
  return ChooseLoads(sequence, cost);
}

DryCache::Outcome DryCache::Serve(const KeyedHistory& history, const ComputeCost& cost, Time now) {
  Sequence sequence = Start(history);
  if (std::cmp_greater(sequence.pages, gpu_.capacity())) {
    return ChooseLoads(sequence, cost);  // It runs uncached.
  }
  for (int32_t i = 0; i < sequence.blocks; ++i) {
    blocks_.push_back({{.key = {.low = history.keys[i] ^ history.weights},
                        .owner = history.user,
                        .history_length = static_cast<uint32_t>(history.tokens),
                        .position = static_cast<uint32_t>(i * policy_.options.page_size)}});
  }
  Match(sequence);
  Outcome outcome = ChooseLoads(sequence, cost);
  blocks_.erase(blocks_.begin(), blocks_.begin() + sequence.unread);
  routes_.erase(routes_.begin(), routes_.begin() + sequence.unread);
  std::vector<Lease> other_pages = Reserve(sequence);
  admission_.NoteVisit(history.user);
  Load();
  Commit(sequence);
  WriteBack(now);
  outcome.ssd_blocks_written = std::exchange(ssd_blocks_written_, 0);
  blocks_.clear();
  other_pages.clear();
  EmptyWorkingPages();
  return outcome;
}

void DryCache::EmptyWorkingPages() {
  for (std::vector<Lease> taken; gpu_.blocks() > kept_pages_;) taken.push_back(gpu_.Allocate());
}

void DryCache::Match(Sequence& sequence) {
  for (const Block& block : blocks_) {
    for (const Route route : kRoutes) SourceOf(route).PrefetchFind(block.info.key);
  }
  UserId last_owner = 0;
  for (size_t i = 0; i < routes_.size(); ++i) {
    for (const Route route : kRoutes) {
      const std::optional<SlotId> slot = SourceOf(route).Find(blocks_[i].info.key);
      if (!slot) continue;
      routes_[i] = route;
      blocks_[i].slot = *slot;
      last_owner = SourceOf(route).info(*slot).owner;
      break;
    }
  }
  KeepUsableMatches(policy_, last_owner, sequence, routes_);
}

DryCache::Outcome DryCache::ChooseLoads(Sequence& sequence, const ComputeCost& cost) {
  const RestoreSplit split = SplitRestore(policy_, cost, links_, {&sequence, 1}, routes_);
  const auto tokens_by = [&](Route route) -> uint64_t {
    return std::ranges::count(routes_, route) * policy_.options.page_size;
  };
  TokenCounts tokens = {tokens_by(Route::kResident), tokens_by(Route::kBus), tokens_by(kFromSsd)};
  tokens.remote = tokens_by(kFromRemote);
  tokens.computed = sequence.tokens - sequence.unread * policy_.options.page_size - tokens.gpu -
                    tokens.cpu - tokens.ssd - tokens.remote;
  return {.tokens = tokens,
          .seconds = split.seconds,
          .compute_seconds = split.seconds - split.stall_seconds - cost.other_seconds,
          .stall_seconds = split.stall_seconds,
          .blocks_recomputed_by_choice = split.recompute};
}

// Hits are leased first, so that making room evicts none of them.
std::vector<Lease> DryCache::Reserve(const Sequence& sequence) {
  for (size_t i = 0; i < routes_.size(); ++i) {
    if (routes_[i] == Route::kCompute) continue;
    Block& block = blocks_[i];
    (IsLoad(routes_[i]) ? block.from : block.page) = SourceOf(routes_[i]).Acquire(block.slot);
  }
  for (Block& block : blocks_) {
    if (!block.page) block.page = gpu_.Allocate();
  }
  std::vector<Lease> other_pages(sequence.pages - sequence.blocks);
  for (Lease& page : other_pages) page = gpu_.Allocate();
  return other_pages;
}

// A block from below passes through the host tier, and stays there. Where that is full of this
// request's blocks, the ones that have arrived make room.
void DryCache::Load() {
  const PageOrigin origin = OriginOfLoad(codec_);
  for (const Route route : {kFromSsd, kFromRemote, Route::kBus, kFromSsd, kFromRemote}) {
    for (size_t i = 0; i < routes_.size(); ++i) {
      if (routes_[i] != route || !blocks_[i].from) continue;
      Block& block = blocks_[i];
      if (route != Route::kBus && host_.capacity() > 0) {
        if (host_.available() == 0) break;
        host_.Publish(host_.Allocate(), block.from.info(), {.reused = true});
      }
      gpu_.PublishLoaded(block.page, block.from.info(), origin);
      block.from = {};
    }
  }
}

void DryCache::Commit(const Sequence& sequence) {
  for (size_t i = blocks_.size(); i-- > 0;) {
    gpu_.Commit(blocks_[i].page, blocks_[i].info, routes_[i] == Route::kCompute, sequence.use);
  }
}

// Renews the copies below, and then makes the ones that are missing.
void DryCache::WriteBack(Time now) {
  std::vector<Lease> from_host;
  for (Block& block : blocks_) {
    const BlockInfo& info = block.page.info();
    const std::optional<SlotId> on_ssd = ssd_.Find(info.key);
    if (on_ssd) ssd_.Touch(*on_ssd);
    const std::optional<SlotId> in_store = remote_.Find(info.key);
    if (in_store) remote_.Touch(*in_store);
    const bool wanted_below =
        (!on_ssd && ssd_.capacity() > 0 && admission_.WouldAdmit(info.owner, now)) ||
        (!in_store && remote_.capacity() > 0);
    const std::optional<SlotId> on_host = host_.Find(info.key);
    if (on_host) host_.Touch(*on_host);
    if (on_host && wanted_below) from_host.push_back(host_.Acquire(*on_host));
    if (on_host || !placement_.ShouldDownload(gpu_.origin(block.page.slot()), wanted_below)) {
      block.page = {};
    }
  }
  for (Lease& page : from_host) WriteBelow(std::exchange(page, {}), now);
  for (const Block& block : blocks_) {
    if (!block.page) continue;
    gpu_.NoteDownload(block.page);
    if (host_.capacity() > 0)
      host_.Publish(host_.Allocate(), block.page.info(), block.page.standing());
    WriteBelow(block.page, now);
  }
}

void DryCache::WriteBelow(const Lease& source, Time now) {
  const BlockInfo& info = source.info();
  if (remote_.capacity() > 0 && !remote_.Find(info.key)) {
    remote_.Publish(remote_.Allocate(), info, source.standing());
  }
  if (ssd_.capacity() == 0 || ssd_.Find(info.key) || !admission_.Admit(info.owner, now)) return;
  ssd_.Publish(ssd_.Allocate(), info, source.standing());
  ++ssd_blocks_written_;
}

}  // namespace reckv::bench
