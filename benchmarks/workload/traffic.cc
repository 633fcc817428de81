#include "benchmarks/workload/traffic.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "base/machine.h"
#include "base/status.h"
#include "base/units.h"
#include "benchmarks/common/block_sizes.h"
#include "hstu/input/id_request.h"
#include "hstu/input/request_rows.h"
#include "runtime/index/block_keys.h"

namespace reckv::bench {

Result<Traffic> Traffic::Hash(const Workload& workload, const ModelConfig& config,
                              const Options& options, size_t warmup) {
  constexpr uint64_t kBytesPerKey = 30;
  Traffic traffic(workload, config, options, warmup);
  uint64_t keys = 0;
  const std::vector<size_t> run_ends = traffic.FindRuns(keys);
  if (const uint64_t available = AvailableMemoryBytes(); keys > available / kBytesPerKey) {
    return ResourceExhausted(
        "the workload's histories make %d blocks, too many to count in %.2f GiB of memory; give "
        "fewer or shorter ones, a larger page_size or --max-requests",
        keys, ToGiB(available));
  }
  traffic.keys_.reserve(keys);
  const BlockKeys hasher("", {}, options);
  Request request;
  std::vector<BlockInfo> blocks;
  for (const size_t index : run_ends) {
    workload.Fill(workload.visits[index], traffic.cap_, request);
    blocks.clear();
    PreparedRequest prepared = TrustIds(config, request);
    if (config.kind == ModelKind::kRetrieval) DetachLastItem(config, /*wanted=*/false, prepared);
    prepared.cache_tokens = CacheTokensOfIds(config, prepared);
    hasher.Append({.user = request.user, .tokens = prepared.cache_tokens}, blocks);
    for (const BlockInfo& block : blocks) traffic.keys_.push_back(block.key.low);
  }
  Demand& demand = traffic.demand_ = traffic.MeasureDemand(/*with_releases=*/false);
  const uint64_t without_releases = demand.reusable_tokens;
  if (workload.facts.releases > 0) demand = traffic.MeasureDemand(/*with_releases=*/true);
  demand.reusable_tokens_without_releases = without_releases;
  return traffic;
}

int32_t Traffic::TokensOf(const Visit& visit) const {
  return static_cast<int32_t>(
      config().CacheableTokens(visit.events - cap_.DroppedEvents(visit.events)));
}

KeyedHistory Traffic::HistoryOf(size_t request) const {
  const Visit& visit = workload_.visits[request];
  const int32_t tokens = TokensOf(visit);
  const int32_t blocks =
      tokens < options_.prefix_cache_min_tokens ? 0 : tokens / options_.page_size;
  return {.user = visit.user,
          .tokens = tokens,
          .pages = DivCeil(tokens, options_.page_size),
          .keys = std::span(keys_).subspan(first_keys_[request], blocks),
          .window = config().form.window,
          .weights = Mix(visit.release)};
}

std::vector<size_t> Traffic::FindRuns(uint64_t& keys) {
  struct GrowthRun {
    size_t dropped_events = SIZE_MAX;
    uint64_t first_key = 0;
  };
  const std::vector<Visit>& visits = workload_.visits;
  std::vector<GrowthRun> runs(size_t{1} +
                              std::ranges::max(visits, {}, &Visit::user).user);  // By user.
  std::vector<size_t> ends;
  first_keys_.resize(visits.size());
  for (size_t i = visits.size(); i-- > 0;) {
    GrowthRun& run = runs[visits[i].user];
    if (const size_t dropped = cap_.DroppedEvents(visits[i].events);
        dropped != run.dropped_events || !config().survives_appends()) {
      run = {dropped, keys};
      keys += TokensOf(visits[i]) / options_.page_size;
      ends.push_back(i);
    }
    first_keys_[i] = run.first_key;
  }
  return ends;
}

Demand Traffic::MeasureDemand(bool with_releases) {
  const std::vector<Visit>& visits = workload_.visits;
  Demand demand;
  absl::flat_hash_set<uint64_t> seen(keys_.size());
  blocks_seen_before_.resize(visits.size());
  for (size_t index = 0; index < visits.size(); ++index) {
    if (with_releases && index > 0 && visits[index].release != visits[index - 1].release)
      seen.clear();
    const KeyedHistory history = HistoryOf(index);
    // A key stands for all before it, so what has been seen is a prefix.
    size_t matched = history.keys.size();
    while (matched > 0 && seen.insert(history.keys[matched - 1]).second) --matched;
    blocks_seen_before_[index] = static_cast<uint32_t>(matched);
    demand.blocks = std::max<uint64_t>(demand.blocks, seen.size());
    demand.blocks_of_all_releases += history.keys.size() - matched;
    demand.longest_pages = std::max<uint64_t>(demand.longest_pages, history.pages);
    if (index < warmup_) continue;
    const int64_t tokens = matched * options_.page_size;
    if (tokens >= options_.prefix_cache_min_tokens) demand.reusable_tokens += tokens;
    demand.tokens += history.tokens;
  }
  demand.working_set_gb = ToGiB(demand.blocks * BlockBytes(config(), options_, Tier::kCpu));
  return demand;
}

}  // namespace reckv::bench
