#include "runtime/step/lookup.h"

#include <algorithm>
#include <cmath>
#include <tuple>

namespace reckv {
namespace {

// A block that moves keeps this batch waiting, and then takes the bus and a second page from
// others.
constexpr double kMoveWeight = 2;
// Without a stated cost, a hit is taken to be as quick as moving this share of its blocks.
constexpr double kHitShareOfMove = 1.0 / 8;
// The index is fetched from memory so many blocks ahead, unless they are being found side by side.
constexpr size_t kLookAhead = 64;
// Reads are sized for a pass that is up to this many times quicker or slower than it has stated,
// and for a queue that ends so much sooner.
constexpr double kCostError = 1.5;

bool AreNeighbours(const Lease& page, const Lease& next) {
  return page && next && PageOf(page) + 1 == PageOf(next);
}

}  // namespace

bool Lookup::MayHold(size_t gpu, UserId user) const {
  return context_.options.share_prefixes || tiers_.gpus[gpu].index.MayListBlocksOf(user) ||
         uploader_.MayBeLoadingFor(gpu, user);
}

void Lookup::Peek(std::span<const BlockInfo> blocks, const FormerBlocks& former,
                  std::span<BlockPresence> found) const {
  if (blocks.empty()) return;
  tiers_.host.index.PrefetchRun(blocks);
  for (size_t gpu = 0; gpu < tiers_.gpus.size(); ++gpu) {
    if (!MayHold(gpu, blocks.front().owner)) continue;
    const PoolIndex& pool = tiers_.gpus[gpu].index;
    pool.PrefetchRun(blocks);
    for (size_t i = 0; i < blocks.size(); ++i, context_.lock.Checkpoint()) {
      const bool held = pool.Find(blocks[i].key).has_value();
      found[i].on_gpu |= held;
      if (held || uploader_.IsLoading(gpu, blocks[i].key)) found[i].gpus |= uint64_t{1} << gpu;
    }
  }
  for (size_t i = 0; i < blocks.size(); ++i, context_.lock.Checkpoint()) {
    const std::optional<SlotId> page = tiers_.host.Find(blocks[i].key);
    found[i].below = page || tiers_.FindBelow(blocks[i].key, /*asked=*/false, former.at(i));
    if (page) found[i].near_gpus = tiers_.host.GpusNear(*page);
  }
}

size_t Lookup::BlocksHeld(size_t gpu, const Reservation& batch) const {
  size_t held = 0;
  for (const Sequence& sequence : batch.sequences) {
    if (!MayHold(gpu, sequence.user)) continue;
    for (const BlockInfo& block : sequence.BlocksOf(batch.blocks)) {
      context_.lock.Checkpoint();
      if (tiers_.gpus[gpu].index.Find(block.key) || uploader_.IsLoading(gpu, block.key)) ++held;
    }
  }
  return held;
}

size_t Lookup::ChooseGpu(const Reservation& batch, const BeginOptions& begin,
                         std::span<const int> open_steps) const {
  if (batch.named_gpu || tiers_.gpus.size() == 1) return batch.named_gpu.value_or(0);
  std::vector<size_t> held(tiers_.gpus.size());
  for (size_t gpu = 0; gpu < held.size(); ++gpu) held[gpu] = BlocksHeld(gpu, batch);

  // Time is counted in moves of one block, and each open step is taken to be like this one.
  const size_t holder = std::ranges::max_element(held) - held.begin();
  const auto lacked_by = [&](size_t gpu) {
    return static_cast<double>(batch.blocks.size() - held[gpu]);
  };
  const double step_time =
      lacked_by(holder) +
      (begin.cost ? begin.cost->other_seconds / uploader_.Cost(holder).seconds_per_block
                  : kHitShareOfMove * static_cast<double>(batch.blocks.size()));
  const auto merit = [&](size_t gpu) RECKV_NEEDS_LOCK {
    const TierIndex& index = tiers_.gpus[gpu].index;
    // The last term sends new users to the device that has taken in the fewest blocks.
    return std::tuple(held[gpu] + index.available() >= batch.pages.size(),
                      -(open_steps[gpu] * step_time + kMoveWeight * lacked_by(gpu)),
                      -open_steps[gpu], -static_cast<int64_t>(index.blocks() + index.evictions()));
  };
  std::vector<decltype(merit(0))> merits;
  merits.reserve(tiers_.gpus.size());
  for (size_t gpu = 0; gpu < tiers_.gpus.size(); ++gpu) merits.push_back(merit(gpu));
  return std::ranges::max_element(merits) - merits.begin();
}

std::vector<size_t> Lookup::Missing(const Reservation& batch) const {
  std::vector<size_t> missing;
  for (size_t i = 0; i < batch.blocks.size(); ++i, context_.lock.Checkpoint()) {
    const BlockInfo& block = batch.blocks[i];
    if (tiers_.gpus[batch.gpu].index.Find(block.key)) continue;
    if (!IsLoad(uploader_.Locate(batch.gpu, block, batch.former.at(i), /*asked=*/false).route))
      missing.push_back(i);
  }
  return missing;
}

void Lookup::PlanLoads(Reservation& batch, const BeginOptions& begin, Matches& matches) const {
  RestoreCosts links = {.bus = uploader_.Cost(batch.gpu),
                        .layers = context_.image().layers(),
                        .queued_seconds = begin.queued_seconds};
  const Time now = context_.Now();
  for (size_t tier = 0; tier < tiers_.lower.size(); ++tier)
    links.tiers.push_back(reader_.Cost(tier, now));
  PassPace pass = {.queued_seconds = begin.queued_seconds / kCostError,
                   .most_seconds = context_.unstated_seconds_per_page.value_or(INFINITY) *
                                   static_cast<double>(batch.pages.size())};
  const auto plan = [&] {
    if (begin.cost) {
      const RestoreSplit split = SplitRestore({context_.options, begin.prefix_only}, *begin.cost,
                                              links, batch.sequences, matches.routes);
      matches.recomputed_by_choice = split.recompute;
      if (context_.options.restore == Restore::kAuto)
        batch.planned_stall_seconds = split.stall_seconds;
      batch.load_seconds = split.load_seconds;
      pass.least_seconds = (split.seconds - split.stall_seconds) / kCostError;
      pass.most_seconds = (split.seconds - split.stall_seconds) * kCostError;
    }
    batch.schedules.clear();
    for (size_t tier = 0; tier < links.tiers.size(); ++tier) {
      const auto blocks = static_cast<int>(std::ranges::count(matches.routes, RouteFromTier(tier)));
      batch.schedules.emplace_back(links.tiers[tier], blocks, links.layers, pass);
    }
  };
  context_.lock.IsLong(batch.blocks.size()) ? context_.lock.WhileUnlocked(plan) : plan();
}

Matches Lookup::Match(Reservation& batch, const BeginOptions& begin) const {
  const BatchPolicy policy = {context_.options, begin.prefix_only};
  PoolIndex& pool = tiers_.gpus[batch.gpu].index;
  Matches matches = {.routes = std::vector(batch.blocks.size(), Route::kCompute)};
  std::vector<size_t> under_way;
  for (Sequence& sequence : batch.sequences) {
    const std::span<const BlockInfo> blocks = sequence.BlocksOf(batch.blocks);
    const std::span<Route> routes = sequence.BlocksOf(matches.routes);
    UserId last_owner = ~sequence.user;  // Blocks that no request has used make nobody return.
    pool.PrefetchRun(blocks);
    const auto pages = std::span(batch.pages).subspan(sequence.first_page);
    for (size_t i = 0; i < blocks.size(); ++i, context_.lock.Checkpoint()) {
      if (i % kLookAhead == 2 && !AreNeighbours(pages[i - 2].lease, pages[i - 1].lease)) {
        for (size_t j = i; j < std::min(i + kLookAhead, blocks.size()); ++j)
          pool.PrefetchFind(blocks[j].key);
      }
      if (const std::optional<SlotId> page = pool.Find(blocks[i].key)) {
        pages[i].lease = pool.Acquire(*page);
        routes[i] = Route::kResident;
        if (pool.standing(*page).requested()) last_owner = pool.info(*page).owner;
      } else if (const Origin origin = uploader_.Locate(
                     batch.gpu, blocks[i], batch.former.at(sequence.first_block + i), batch.asked);
                 IsLoad(origin.route)) {
        routes[i] = origin.route;
        if (origin.standing.requested()) last_owner = origin.owner;
        if (origin.under_way != nullptr) under_way.push_back(sequence.first_block + i);
      } else if (begin.prefix_only) {
        break;
      }
    }
    KeepUsableMatches(policy, last_owner, sequence, routes);
  }

  batch.planned_stall_seconds = batch.load_seconds = 0;
  if (std::ranges::any_of(matches.routes, IsLoad)) PlanLoads(batch, begin, matches);

  for (const Sequence& sequence : batch.sequences) {
    matches.unread += sequence.unread;
    for (int32_t i = 0; i < sequence.blocks; ++i) {
      Lease& lease = batch.pages[sequence.first_page + i].lease;
      if (lease && matches.routes[sequence.first_block + i] != Route::kResident) lease = {};
    }
  }
  matches.shared_uploads =
      std::ranges::count_if(under_way, [&](size_t block) { return IsLoad(matches.routes[block]); });
  return matches;
}

}  // namespace reckv
