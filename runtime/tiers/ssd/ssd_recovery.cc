#include <algorithm>
#include <vector>

#include "base/log.h"
#include "base/status.h"
#include "runtime/tiers/ssd/ssd_folder.h"

namespace reckv {
namespace {

struct Stored {
  uint64_t sequence;
  uint32_t folder;
  SlotId slot;
};

// A block records the length of its history when it was written, so the first blocks of a long
// history may look short. They are kept if a long block descends from them.
void SkipShortHistories(std::deque<SsdFolder>& folders,
                        const std::vector<Stored>& stored) RECKV_NEEDS_LOCK {
  Context& context = folders.front().context;
  const int floor_tokens = context.options.prefix_cache_min_tokens;
  const auto info_of = [&](const Stored& block) RECKV_NEEDS_LOCK -> const BlockInfo& {
    return folders[block.folder].link.index.info(block.slot);
  };
  const auto is_short = [&](const Stored& block) RECKV_NEEDS_LOCK {
    return info_of(block).history_length < static_cast<uint32_t>(floor_tokens);
  };
  const auto key_of = [&](uint32_t i) RECKV_NEEDS_LOCK { return info_of(stored[i]).key.low; };

  std::vector<uint32_t> short_by_key;  // Places in `stored`.
  for (uint32_t i = 0; i < stored.size(); ++i) {
    if (is_short(stored[i])) short_by_key.push_back(i);
  }
  std::ranges::sort(short_by_key, std::less(), key_of);

  std::vector<bool> kept(stored.size());
  for (const Stored& block : stored) {
    if (is_short(block)) continue;
    for (uint64_t parent = info_of(block).parent;;) {
      const auto found = std::ranges::lower_bound(short_by_key, parent, std::less(), key_of);
      if (found == short_by_key.end() || key_of(*found) != parent || kept[*found]) break;
      kept[*found] = true;
      parent = info_of(stored[*found]).parent;
    }
  }
  for (const uint32_t i : short_by_key) {
    if (kept[i]) continue;
    folders[stored[i].folder].link.index.Drop(stored[i].slot);
    ++context.stats.skipped_short_on_load;
  }
}

}  // namespace

Result<uint64_t> RecoverBlocks(std::deque<SsdFolder>& folders) {
  std::vector<Stored> stored;
  for (uint32_t folder = 0; folder < folders.size(); ++folder) {
    SsdFolder& ssd = folders[folder];
    stored.reserve(stored.size() + ssd.link.index.capacity());
    RECKV_RETURN_IF_ERROR(ssd.store.files().Scan(
        [&](SlotId slot, const SlotRecord& record, bool /*intact*/) RECKV_NEEDS_LOCK {
          if (Index(slot) >= ssd.link.index.capacity()) return;
          ssd.states[Index(slot)] = record.state;
          ssd.link.index.SetInfo(slot, ssd.context.FromStored(record.info));
          if (record.state == SlotState::kBlock) stored.push_back({record.sequence, folder, slot});
        }));
  }
  std::ranges::sort(stored, std::less(), &Stored::sequence);
  const uint64_t last_sequence = stored.empty() ? 0 : stored.back().sequence;

  for (const Stored& block : stored) {
    TierIndex& index = folders[block.folder].link.index;
    const BlockInfo info = index.info(block.slot);
    // A block is stored twice when its first copy went bad, so the newer copy wins.
    if (const std::optional<Location> older = folders.front().link.tier.Find(info.key)) {
      older->link->index.Drop(older->slot);
    }
    index.Publish(index.Acquire(block.slot), info, {.version = VersionTagIn(block.sequence)});
  }
  std::erase_if(stored, [&](const Stored& block) RECKV_NEEDS_LOCK {
    return !folders[block.folder].link.index.listed(block.slot);
  });
  SkipShortHistories(folders, stored);

  if (!stored.empty()) {
    const uint64_t skipped = folders.front().context.stats.skipped_short_on_load;
    LogInfo("recovered %d blocks from the SSD tier, and skipped %d of histories under the floor",
            stored.size() - skipped, skipped);
  }
  return last_sequence;
}

}  // namespace reckv
