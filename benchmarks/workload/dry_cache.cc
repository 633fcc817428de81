#include "benchmarks/workload/dry_cache.h"

#include <algorithm>
#include <cmath>

namespace reckv::bench {
namespace {

TierIndex MakeIndex(uint64_t capacity, const Options& options, const DryCache::Setup& setup) {
  return {static_cast<uint32_t>(std::min(capacity, setup.slots_needed)),
          EvictionPolicy(options.eviction, setup.attention_width)};
}

}  // namespace

DryCache::DryCache(const Options& options, const Setup& setup)
    : options_(options),
      links_(setup.links),
      host_adds_room_(setup.capacity.cpu > setup.capacity.gpu),
      gpu_(MakeIndex(setup.capacity.gpu, options, setup)),
      host_(MakeIndex(setup.capacity.cpu, options, setup)),
      ssd_(MakeIndex(setup.capacity.ssd, options, setup)),
      origins_(gpu_.capacity()),
      admission_(options, setup.ssd_block_bytes) {}

TierIndex& DryCache::IndexOf(Source source) {
  return source == Source::kGpu ? gpu_ : source == Source::kCpu ? host_ : ssd_;
}

DryCache::Outcome DryCache::Serve(const KeyedHistory& history, const ComputeCost& cost, Time now) {
  blocks_.clear();
  for (const uint64_t key : history.keys) {
    blocks_.push_back({{.key = {.low = key},
                        .owner = history.user,
                        .history_length = static_cast<uint32_t>(history.tokens),
                        .position = static_cast<uint32_t>(blocks_.size() * options_.page_size)}});
  }
  const auto pages = static_cast<size_t>(history.pages);
  if (pages > gpu_.capacity()) return Plan(history, cost);  // It runs uncached.
  const bool returning = Match(history);
  Outcome outcome = Plan(history, cost);

  // Hits are leased first. The pages that are no block take room too.
  for (Block& block : blocks_) {
    if (block.source == Source::kCompute) continue;
    (block.source == Source::kGpu ? block.page : block.from) =
        IndexOf(block.source).Acquire(block.slot);
  }
  for (Block& block : blocks_) {
    if (!block.page) block.page = gpu_.Allocate();
  }
  std::vector<Lease> spare(pages - blocks_.size());
  for (Lease& page : spare) page = gpu_.Allocate();
  admission_.NoteVisit(history.user);

  Load();
  Publish(returning);
  WriteThrough(now);
  outcome.ssd_blocks_written = std::exchange(ssd_blocks_written_, 0);
  blocks_.clear();
  return outcome;
}

bool DryCache::Match(const KeyedHistory& history) {
  for (const Block& block : blocks_) {
    for (const TierIndex* index : {&gpu_, &host_, &ssd_}) index->PrefetchFind(block.info.key);
  }
  int64_t matched_tokens = 0;
  bool returning = false;
  for (Block& block : blocks_) {
    for (const Source source : {Source::kGpu, Source::kCpu, Source::kSsd}) {
      const std::optional<SlotId> slot = IndexOf(source).Find(block.info.key);
      if (!slot) continue;
      block.source = source;
      block.slot = *slot;
      matched_tokens += options_.page_size;
      returning = IndexOf(source).info(*slot).owner == history.user;
      break;
    }
  }
  if (matched_tokens < options_.prefix_cache_min_tokens) {
    for (Block& block : blocks_) block.source = Source::kCompute;
  }
  return returning;
}

DryCache::Outcome DryCache::Plan(const KeyedHistory& history, const ComputeCost& cost) {
  const int32_t page_size = options_.page_size;
  const auto blocks = static_cast<int32_t>(blocks_.size());
  Outcome outcome = {.compute_seconds = ComputeSeconds(cost, {blocks * page_size, history.tokens})};
  items_.clear();
  for (int32_t i = blocks - 1; i >= 0; --i) {
    const double seconds = ComputeSeconds(cost, {i * page_size, (i + 1) * page_size});
    if (blocks_[i].source == Source::kCompute) {
      outcome.compute_seconds += seconds;
    } else if (blocks_[i].source != Source::kGpu) {
      items_.push_back({.id = static_cast<size_t>(i),
                        .compute_seconds = options_.restore == Restore::kAuto ? seconds : INFINITY,
                        .bus_blocks = 1,
                        .ssd_blocks = blocks_[i].source == Source::kSsd ? 1 : 0});
    }
  }
  RestoreCosts costs = links_;
  costs.fixed_compute_seconds = cost.other_seconds + outcome.compute_seconds;
  if (options_.restore == Restore::kAuto) SortByWorthRecomputing(costs, items_);
  const RestoreSplit split = PlanRestore(costs, items_);
  for (const RestoreItem& item : std::span(items_).first(split.recompute)) {
    blocks_[item.id].source = Source::kCompute;
    outcome.compute_seconds += item.compute_seconds;
  }
  outcome.seconds = split.seconds;
  outcome.stall_seconds = split.stall_seconds;

  const auto tokens_from = [&](Source source) -> uint64_t {
    return std::ranges::count(blocks_, source, &Block::source) * page_size;
  };
  TokenCounts& tokens = outcome.tokens;
  tokens = {tokens_from(Source::kGpu), tokens_from(Source::kCpu), tokens_from(Source::kSsd)};
  tokens.computed = history.tokens - tokens.gpu - tokens.cpu - tokens.ssd;
  return outcome;
}

// A block from the SSD passes through the host tier, and stays there. Where that is full of this
// request's blocks, the ones that have arrived make room.
void DryCache::Load() {
  const bool lossy = options_.offload_codec != OffloadCodec::kNone;
  const auto arrive = [&](Block& block) {
    gpu_.Publish(block.page, block.from.info(), /*reused=*/true);
    origins_[PageOf(block.page)] = lossy ? PageOrigin::kDecoded : PageOrigin::kCopied;
    block.from = {};
  };
  for (const Source source : {Source::kSsd, Source::kCpu, Source::kSsd}) {
    for (Block& block : blocks_) {
      if (block.source != source || !block.from) continue;
      if (source == Source::kSsd && host_.capacity() > 0) {
        if (host_.available() == 0) break;
        host_.Publish(host_.Allocate(), block.from.info(), /*reused=*/true);
      }
      arrive(block);
    }
  }
}

// From the end, so that a history loses its tail first.
void DryCache::Publish(bool returning) {
  for (size_t i = blocks_.size(); i-- > 0;) {
    Block& block = blocks_[i];
    if (block.source == Source::kCompute) {
      if (gpu_.Publish(block.page, block.info, returning)) {
        origins_[PageOf(block.page)] = PageOrigin::kComputed;
        continue;
      }
      block.page = gpu_.Acquire(gpu_.Find(block.info.key).value());
    }
    gpu_.Touch(block.page.slot());
  }
}

// Renews the copies below, and then makes the ones that are missing.
void DryCache::WriteThrough(Time now) {
  std::vector<Lease> from_host;
  for (Block& block : blocks_) {
    const BlockInfo& info = block.page.info();
    const std::optional<SlotId> on_ssd = ssd_.Find(info.key);
    if (on_ssd) ssd_.Touch(*on_ssd);
    const bool ssd_wants = !on_ssd && ssd_.capacity() > 0 && admission_.WouldAdmit(info.owner, now);
    const std::optional<SlotId> on_host = host_.Find(info.key);
    if (on_host) host_.Touch(*on_host);
    if (on_host && ssd_wants) from_host.push_back(host_.Acquire(*on_host));
    const PageOrigin origin = origins_[PageOf(block.page)];
    const bool host_wants =
        origin == PageOrigin::kComputed ? host_.capacity() > 0 : host_adds_room_;
    if (on_host || origin == PageOrigin::kDecoded || (!host_wants && !ssd_wants)) block.page = {};
  }
  for (Lease& page : from_host) WriteToSsd(std::exchange(page, {}), now);
  for (const Block& block : blocks_) {
    if (!block.page) continue;
    origins_[PageOf(block.page)] = PageOrigin::kCopied;
    if (host_.capacity() > 0)
      host_.Publish(host_.Allocate(), block.page.info(), block.page.reused());
    WriteToSsd(block.page, now);
  }
}

void DryCache::WriteToSsd(const Lease& source, Time now) {
  const BlockInfo& info = source.info();
  if (ssd_.capacity() == 0 || ssd_.Find(info.key) || !admission_.Admit(info.owner, now)) return;
  ssd_.Publish(ssd_.Allocate(), info, source.reused());
  ++ssd_blocks_written_;
}

}  // namespace reckv::bench
