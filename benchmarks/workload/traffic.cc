#include "benchmarks/workload/traffic.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "base/machine.h"
#include "base/status.h"
#include "base/units.h"
#include "benchmarks/sizing.h"

namespace reckv::bench {

void Traffic::ForEach(
    const std::function<void(size_t, const Request&, const Claim&)>& visit) const {
  const BlockKeys keys("", "", "", options.page_size);
  const HistoryCap cap(options);
  Request request;
  for (size_t i = 0; i < workload.visits.size(); ++i) {
    workload.Fill(workload.visits[i], cap, request);
    const std::vector<uint64_t> tokens = CacheTokens(request);
    const History history = {request.user, tokens};
    visit(i, request, Claim::Describe({&history, 1}, keys, options));
  }
}

Result<Demand> Traffic::Measure() const {
  constexpr uint64_t kLeastBytesPerBlock = 10;
  const uint64_t blocks = workload.facts.events * (config.action_table ? 2 : 1) / options.page_size;
  if (const uint64_t available = AvailableMemoryBytes(); blocks > available / kLeastBytesPerBlock) {
    return ResourceExhausted(
        "the workload's histories make %d blocks, too many to count in %.2f GiB of memory; give "
        "fewer or shorter ones, a larger page_size or --max-requests",
        blocks, ToGiB(available));
  }
  Demand demand;
  absl::flat_hash_set<uint64_t> seen;
  ForEach([&](size_t index, const Request& /*request*/, const Claim& claim) {
    for (const BlockInfo& block : claim.blocks) seen.prefetch(block.key.low);
    int64_t matched = 0;
    for (const BlockInfo& block : claim.blocks) {
      if (!seen.insert(block.key.low).second) matched += options.page_size;
    }
    demand.longest_pages = std::max<uint64_t>(demand.longest_pages, claim.pages.size());
    if (index < warmup) return;
    if (matched >= options.prefix_cache_min_tokens) demand.reusable_tokens += matched;
    demand.tokens += claim.lines.front().tokens;
  });
  demand.blocks = seen.size();
  demand.working_set_gb = ToGiB(demand.blocks * BlockBytes(config, options, Tier::kCpu));
  return demand;
}

}  // namespace reckv::bench
