#include "runtime/prefetch.h"

#include <algorithm>
#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"

namespace reckv {
namespace {

// Under a window, the first of a history's blocks that a step would read as things stand.
size_t FirstBlockRead(CacheState& cache, const History& history, std::span<const BlockInfo> blocks,
                      const FormerBlocks& former) RECKV_MAY_YIELD {
  if (history.window <= 0) return 0;
  Sequence sequence = {.blocks = static_cast<int32_t>(blocks.size()), .window = history.window};
  std::vector<BlockPresence> presence(blocks.size());
  cache.reservations.lookup().Peek(blocks, former, presence);
  std::vector<Route> routes(blocks.size());
  std::ranges::transform(presence, routes.begin(), [](const BlockPresence& found) {
    return found.on_gpu || found.below ? Route::kResident : Route::kCompute;
  });
  KeepUsableMatches({cache.context.options}, history.user, sequence, routes);
  return sequence.unread;
}

}  // namespace

void StartPrefetches(CacheState& cache, const BlockKeys& keys, const History& history,
                     std::span<const BlockInfo> blocks, Use use) {
  Tiers& tiers = *cache.tiers;
  if (!tiers.host.index.retains()) return;
  FormerBlocks former;
  former.Add(cache.context, tiers, keys, history, blocks, /*first=*/0, /*will_ask=*/true);

  // More than the host tier keeps for them would only push out the first blocks again.
  const TierIndex& host = tiers.host.index;
  const size_t share = use == Use::kSpare ? host.spare_share() : host.capacity();
  const auto start = [&cache, share, use, version = keys.version()](
                         Location from, const BlockInfo& block) RECKV_NEEDS_LOCK {
    if (cache.reader.prefetches().size() >= share) return false;
    const Standing stored = from.link->index.standing(from.slot);
    cache.reader.Prefetch(
        from, block,
        use == Use::kSpare ? stored.OfCopy(version, use) : Standing::OfComputed(version, use));
    return true;
  };
  size_t room = share;
  std::vector<BlockInfo> questions;
  const auto wanted = std::make_shared<absl::flat_hash_map<BlockKey, BlockInfo, BlockKeyHash>>();
  for (size_t i = FirstBlockRead(cache, history, blocks, former); i < blocks.size(); ++i) {
    const BlockInfo& block = blocks[i];
    cache.context.lock.Checkpoint();
    if (tiers.IsOnAnyGpu(block.key)) continue;
    if (room-- == 0) break;
    if (const std::optional<SlotId> page = tiers.host.Find(block.key)) {
      tiers.host.index.Touch(*page, use);
    } else if (const auto below = tiers.FindBelow(block.key, /*asked=*/false, former.at(i))) {
      if (!start(*below, block)) break;
    } else if (tiers.HasSharedTier()) {
      for (const BlockInfo* name : {&block, former.at(i)}) {
        if (name != nullptr) wanted->emplace(questions.emplace_back(*name).key, block);
      }
    }
  }
  if (questions.empty() || cache.remote_lookup.IsBusy()) return;
  cache.remote_lookup.Ask(questions, [&cache, wanted, start](Location found) RECKV_NEEDS_LOCK {
    const BlockInfo& block = wanted->at(found.link->index.info(found.slot).key);
    if (!cache.tiers->host.Find(block.key)) start(found, block);
  });
}

}  // namespace reckv
