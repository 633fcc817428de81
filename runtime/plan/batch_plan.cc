#include "runtime/plan/batch_plan.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "base/units.h"

namespace reckv {
namespace {

// How many of a history's first blocks no token to compute, and no candidate, would attend to.
int32_t BlocksBeyondWindow(int32_t page_size, const Sequence& sequence,
                           std::span<const Route> routes) {
  if (sequence.window <= 0) return 0;
  int32_t block = sequence.blocks;
  for (int32_t first_key = block * page_size - sequence.window;
       block > 0 && block * page_size > first_key;) {
    if (routes[--block] == Route::kCompute) first_key = block * page_size - sequence.window;
  }
  return block;
}

RestoreSplit Split(const BatchPolicy& policy, bool may_recompute, const ComputeCost& cost,
                   RestoreCosts links, std::span<const Sequence> batch, std::span<Route> routes) {
  const int32_t page_size = policy.options.page_size;
  links.fixed_compute_seconds = cost.other_seconds;
  std::vector<RestoreItem> items;
  items.reserve(routes.size());
  for (const Sequence& sequence : batch) {
    links.fixed_compute_seconds += cost.Seconds({sequence.blocks * page_size, sequence.tokens});
    // From the end, the only order in which a prefix can be given up. It takes resident blocks
    // along.
    for (int32_t i = sequence.blocks - 1; i >= sequence.unread; --i) {
      const size_t block = sequence.first_block + i;
      const double seconds = cost.Seconds({i * page_size, (i + 1) * page_size});
      if (routes[block] == Route::kCompute) {
        links.fixed_compute_seconds += seconds;
      } else if (policy.prefix_only || IsLoad(routes[block])) {
        // Recomputing a block also spares restoring it.
        const double restore =
            IsLoad(routes[block]) ? cost.restore_seconds_per_token * page_size : 0;
        links.fixed_compute_seconds += restore;
        items.push_back({block, may_recompute ? seconds - restore : INFINITY, routes[block]});
      }
    }
    while (!items.empty() && !IsLoad(items.back().route)) items.pop_back();
  }
  if (may_recompute && !policy.prefix_only) SortByWorthRecomputing(links, items);

  const RestoreSplit split = PlanRestore(links, items);
  for (const RestoreItem& item : std::span(items).first(split.recompute)) {
    routes[item.id] = Route::kCompute;
  }
  return split;
}

}  // namespace

Sequence Sequence::After(const Sequence& previous, UserId user, int32_t tokens,
                         const Options& options) {
  const bool under_floor = tokens < options.prefix_cache_min_tokens;
  return {.user = user,
          .tokens = tokens,
          .first_block = previous.first_block + previous.blocks,
          .blocks = under_floor ? 0 : tokens / options.page_size,
          .first_page = previous.first_page + previous.pages,
          .pages = DivCeil(tokens, options.page_size),
          .under_floor = under_floor};
}

void KeepUsableMatches(const BatchPolicy& policy, UserId last_owner, Sequence& sequence,
                       std::span<Route> routes) {
  sequence.unread = BlocksBeyondWindow(policy.options.page_size, sequence, routes);
  // Blocks that nobody will read are as good as matched, as far as the floor goes.
  std::ranges::fill(routes.first(sequence.unread), Route::kResident);
  if (policy.prefix_only) {
    std::fill(std::ranges::find(routes, Route::kCompute), routes.end(), Route::kCompute);
  }
  const int64_t matched_tokens =
      (std::ssize(routes) - std::ranges::count(routes, Route::kCompute)) * policy.options.page_size;
  sequence.use =
      matched_tokens > 0 && last_owner == sequence.user ? Use::kReturning : Use::kRequest;
  sequence.match_under_floor =
      matched_tokens > 0 && matched_tokens < policy.options.prefix_cache_min_tokens;
  if (sequence.match_under_floor) {
    sequence.unread = 0;
    std::ranges::fill(routes, Route::kCompute);
  }
  std::ranges::fill(routes.first(sequence.unread), Route::kCompute);
}

RestoreSplit SplitRestore(const BatchPolicy& policy, const ComputeCost& cost,
                          const RestoreCosts& links, std::span<Sequence> batch,
                          std::span<Route> routes) {
  const bool may_recompute = policy.options.restore == Restore::kAuto;
  if (std::ranges::all_of(batch, [](const Sequence& one) { return one.unread == 0; }))
    return Split(policy, may_recompute, cost, links, batch, routes);

  const RestoreSplit within_windows = Split(policy, false, cost, links, batch, routes);
  if (!may_recompute) return within_windows;
  std::vector<Sequence> whole(batch.begin(), batch.end());
  for (Sequence& sequence : whole) sequence.unread = 0;
  std::vector<Route> whole_routes(routes.begin(), routes.end());
  const RestoreSplit split = Split(policy, true, cost, links, whole, whole_routes);
  if (split.seconds >= within_windows.seconds) return within_windows;
  std::ranges::copy(whole, batch.begin());
  std::ranges::copy(whole_routes, routes.begin());
  return split;
}

}  // namespace reckv
