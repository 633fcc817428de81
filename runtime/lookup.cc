#include "runtime/lookup.h"

#include <algorithm>
#include <tuple>

#include "runtime/restore_planner.h"

namespace reckv {
namespace {

// Queueing behind this many more steps than another device has costs more than moving the blocks.
constexpr int kOverloadSteps = 2;

bool MustLoad(const Found& found) { return found.cached() && !found.resident; }

}  // namespace

size_t Lookup::ChooseGpu(const Claim& claim, std::span<const int> open_steps) const {
  if (tiers_.gpus.size() == 1) return 0;
  const int fewest_steps = std::ranges::min(open_steps);
  const auto merit = [&](size_t gpu) {
    const TierIndex& index = tiers_.gpus[gpu].index;
    const size_t held = std::ranges::count_if(
        claim.blocks, [&](const BlockInfo& block) { return index.Find(block.key).has_value(); });
    // The last term sends new users to the device that has taken in the fewest blocks.
    return std::tuple(held + index.available() >= claim.pages.size(),
                      open_steps[gpu] < fewest_steps + kOverloadSteps, held, -open_steps[gpu],
                      -static_cast<int64_t>(index.blocks() + index.evictions()));
  };
  std::vector<decltype(merit(0))> merits;
  merits.reserve(tiers_.gpus.size());
  for (size_t gpu = 0; gpu < tiers_.gpus.size(); ++gpu) merits.push_back(merit(gpu));
  return std::ranges::max_element(merits) - merits.begin();
}

std::vector<BlockInfo> Lookup::Missing(const Claim& claim, size_t gpu) const {
  std::vector<BlockInfo> missing;
  std::ranges::copy_if(claim.blocks, std::back_inserter(missing), [&](const BlockInfo& block) {
    return !tiers_.gpus[gpu].index.Find(block.key) &&
           uploader_.Locate(gpu, block.key).source == Source::kCompute;
  });
  return missing;
}

Matches Lookup::Match(Claim& claim, const BeginOptions& begin) const {
  Matches matches = {.blocks = std::vector<Found>(claim.blocks.size())};
  for (Claim::Line& line : claim.lines) {
    MatchLine(claim, line, begin.prefix_only,
              std::span(matches.blocks).subspan(line.first_block, line.blocks));
  }
  if (options_.restore == Restore::kAuto && begin.cost &&
      std::ranges::any_of(matches.blocks, MustLoad)) {
    SplitRestore(claim, *begin.cost, begin.prefix_only, matches);
  }
  return matches;
}

void Lookup::MatchLine(const Claim& claim, Claim::Line& line, bool prefix_only,
                       std::span<Found> found) const {
  const auto blocks = std::span(claim.blocks).subspan(line.first_block, line.blocks);
  const TierIndex& pool = tiers_.gpus[claim.gpu].index;
  for (const BlockInfo& block : blocks) pool.PrefetchFind(block.key);

  int64_t matched_tokens = 0;
  size_t last_match = 0;
  for (size_t i = 0; i < blocks.size(); ++i) {
    if (const std::optional<SlotId> page = pool.Find(blocks[i].key)) {
      found[i] = {.resident = true, .origin = {Source::kGpu, claim.gpu, *page}};
    } else {
      found[i].origin = uploader_.Locate(claim.gpu, blocks[i].key);
    }
    if (!found[i].cached() && claim.asked_remote) {
      const std::optional<SlotId> entry = tiers_.remote->index().Find(blocks[i].key);
      if (entry) found[i].origin = {.source = Source::kRemote, .slot = *entry};
    }
    if (found[i].cached()) {
      matched_tokens += options_.page_size;
      last_match = i;
    } else if (prefix_only) {
      break;
    }
  }
  line.returning =
      matched_tokens > 0 && tiers_.OwnerOf(blocks[last_match].key, claim.gpu) == line.user;
  line.match_under_floor = matched_tokens > 0 && matched_tokens < options_.prefix_cache_min_tokens;
  if (line.match_under_floor) std::ranges::fill(found, Found{});
}

void Lookup::SplitRestore(Claim& claim, const ComputeCost& cost, bool prefix_only,
                          Matches& matches) const {
  RestoreCosts costs = {.bus = uploader_.Cost(claim.gpu),
                        .ssd = reader_.Cost(tiers_.clock.Now()),
                        .remote = remote_.Cost(tiers_.clock.Now()),
                        .layers = tiers_.image().layers(),
                        .fixed_compute_seconds = cost.other_seconds};
  std::vector<RestoreItem> items;
  for (const Claim::Line& line : claim.lines) {
    const int32_t page_size = options_.page_size;
    costs.fixed_compute_seconds += ComputeSeconds(cost, {line.blocks * page_size, line.tokens});
    // From the end, the only order in which a prefix can be given up; it takes resident blocks
    // along.
    for (int32_t i = line.blocks - 1; i >= 0; --i) {
      const Found& found = matches.blocks[line.first_block + i];
      const double seconds = ComputeSeconds(cost, {i * page_size, (i + 1) * page_size});
      if (!found.cached()) {
        costs.fixed_compute_seconds += seconds;
      } else if (prefix_only || !found.resident) {
        items.push_back({.id = static_cast<size_t>(line.first_block + i),
                         .compute_seconds = seconds,
                         .bus_blocks = found.resident ? 0 : 1,
                         .ssd_blocks = found.origin.source == Source::kSsd ? 1 : 0,
                         .remote_blocks = found.origin.source == Source::kRemote ? 1 : 0});
      }
    }
    while (!items.empty() && items.back().bus_blocks == 0) items.pop_back();
  }
  if (!prefix_only) SortByWorthRecomputing(costs, items);

  const RestoreSplit split = PlanRestore(costs, items);
  for (const RestoreItem& item : std::span(items).first(split.recompute)) {
    matches.blocks[item.id] = {};
  }
  matches.recomputed_by_choice = split.recompute;
  claim.planned_stall_seconds = split.stall_seconds;
}

}  // namespace reckv
