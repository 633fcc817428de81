#include "runtime/tiers/former_blocks.h"

#include <algorithm>
#include <new>

#include "base/units.h"

namespace reckv {
namespace {

// A block is mostly in the same tier as the one before it, so that tier is tried first.
bool LacksAny(Context& context, const Tiers& tiers,
              std::span<const BlockInfo> blocks) RECKV_MAY_YIELD {
  auto holder = tiers.local.begin();
  for (const BlockInfo& block : blocks) {
    const auto holds = [&](const TierIndex* index) { return index->Find(block.key).has_value(); };
    if (!holds(*holder)) holder = std::ranges::find_if(tiers.local, holds);
    if (holder == tiers.local.end()) return true;
    context.lock.Checkpoint();
  }
  return false;
}

}  // namespace

void FormerBlocks::Add(Context& context, const Tiers& tiers, const BlockKeys& keys,
                       const History& history, std::span<const BlockInfo> blocks, size_t first,
                       bool will_ask) {
  if (!history.former || !(tiers.recovered_blocks || (will_ask && tiers.HasSharedTier()))) return;
  // If the window's blocks are all here, those before it will not be read.
  if (history.window > 0) {
    const size_t in_window = DivCeil<size_t>(history.window, context.shape.page_size);
    blocks = blocks.last(std::min(blocks.size(), in_window));
  }
  if (!LacksAny(context, tiers, blocks)) return;
  context.lock.WhileUnlocked([&] {
    try {
      blocks_.resize(first);
      keys.AppendFormer(history, blocks_);
    } catch (const std::bad_alloc&) {  // That costs some hits, and must not cost the cache.
    }
  });
}

}  // namespace reckv
