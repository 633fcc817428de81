#include "runtime/step/lookup.h"

#include <algorithm>
#include <tuple>

namespace reckv {
namespace {

// Queueing behind this many more steps than another device has costs more than moving the blocks.
constexpr int kOverloadSteps = 2;
// The index is fetched from memory so many blocks ahead.
constexpr size_t kLookAhead = 64;

}  // namespace

size_t Lookup::ChooseGpu(const Reservation& batch, std::span<const int> open_steps) const {
  if (tiers_.gpus.size() == 1) return 0;
  const auto merit = [&](size_t gpu) RECKV_MAY_YIELD {
    const TierIndex& index = tiers_.gpus[gpu].index;
    size_t held = 0;
    for (const BlockInfo& block : batch.blocks) {
      context_.lock.Checkpoint();
      if (index.Find(block.key)) ++held;
    }
    // The last term sends new users to the device that has taken in the fewest blocks.
    return std::tuple(held + index.available() >= batch.pages.size(),
                      open_steps[gpu] < std::ranges::min(open_steps) + kOverloadSteps, held,
                      -open_steps[gpu], -static_cast<int64_t>(index.blocks() + index.evictions()));
  };
  std::vector<decltype(merit(0))> merits;
  merits.reserve(tiers_.gpus.size());
  for (size_t gpu = 0; gpu < tiers_.gpus.size(); ++gpu) merits.push_back(merit(gpu));
  return std::ranges::max_element(merits) - merits.begin();
}

std::vector<BlockInfo> Lookup::Missing(const Reservation& batch) const {
  std::vector<BlockInfo> missing;
  for (const BlockInfo& block : batch.blocks) {
    context_.lock.Checkpoint();
    if (tiers_.gpus[batch.gpu].index.Find(block.key)) continue;
    if (!IsLoad(uploader_.Locate(batch.gpu, block.key, /*asked=*/false).route))
      missing.push_back(block);
  }
  return missing;
}

Matches Lookup::Match(Reservation& batch, const BeginOptions& begin) const {
  const BatchPolicy policy = {context_.options, begin.prefix_only};
  PoolIndex& pool = tiers_.gpus[batch.gpu].index;
  Matches matches = {.routes = std::vector(batch.blocks.size(), Route::kCompute)};
  std::vector<size_t> under_way;
  for (Sequence& sequence : batch.sequences) {
    const std::span<const BlockInfo> blocks = sequence.BlocksOf(batch.blocks);
    const std::span<Route> routes = sequence.BlocksOf(matches.routes);
    UserId last_owner = 0;
    for (size_t i = 0; i < blocks.size(); ++i, context_.lock.Checkpoint()) {
      if (i % kLookAhead == 0) {
        for (size_t j = i; j < std::min(i + kLookAhead, blocks.size()); ++j)
          pool.PrefetchFind(blocks[j].key);
      }
      if (const std::optional<SlotId> page = pool.Find(blocks[i].key)) {
        batch.pages[sequence.first_page + i].lease = pool.Acquire(*page);
        routes[i] = Route::kResident;
        last_owner = pool.info(*page).owner;
      } else if (const Origin origin = uploader_.Locate(batch.gpu, blocks[i].key, batch.asked);
                 IsLoad(origin.route)) {
        routes[i] = origin.route;
        last_owner = origin.owner;
        if (origin.under_way != nullptr) under_way.push_back(sequence.first_block + i);
      } else if (begin.prefix_only) {
        break;
      }
    }
    KeepUsableMatches(policy, last_owner, sequence, routes);
  }

  batch.planned_stall_seconds = batch.load_seconds = 0;
  if (begin.cost && std::ranges::any_of(matches.routes, IsLoad)) {
    RestoreCosts links = {.bus = uploader_.Cost(batch.gpu),
                          .layers = context_.image().layers(),
                          .queued_seconds = begin.queued_seconds};
    const Time now = context_.Now();
    for (size_t tier = 0; tier < tiers_.lower.size(); ++tier)
      links.tiers.push_back(reader_.Cost(tier, now));
    const auto plan = [&] {
      const RestoreSplit split =
          SplitRestore(policy, *begin.cost, links, batch.sequences, matches.routes);
      matches.recomputed_by_choice = split.recompute;
      if (context_.options.restore == Restore::kAuto)
        batch.planned_stall_seconds = split.stall_seconds;
      batch.load_seconds = split.load_seconds;
    };
    context_.lock.IsLong(batch.blocks.size()) ? context_.lock.WhileUnlocked(plan) : plan();
  }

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
