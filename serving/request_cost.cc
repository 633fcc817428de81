#include "serving/request_cost.h"

#include <algorithm>
#include <vector>

#include "device/codec.h"

namespace reckv::serving {

Pricer::Pricer(const Runner& runner, const KvCache* cache, const Options& options)
    : runner_(runner),
      page_size_(options.page_size),
      restores_(cache != nullptr && StoresInputs(cache->offload_codec())),
      may_recompute_(options.restore == Restore::kAuto),
      has_remote_(!options.remote_url.empty()) {}

RequestCost Pricer::BeforeStep(const PreparedRequest& request,
                               std::span<const BlockPresence> blocks) const {
  std::vector<Source> sources(blocks.size(), Source::kUnread);
  int64_t missing = 0;
  // From the end, as far back as a window reaches from the first token that is computed.
  auto first_computed = static_cast<int32_t>(blocks.size()) * page_size_;
  for (auto block = static_cast<int32_t>(blocks.size());
       block > 0 && block * page_size_ > runner_.config().FirstKey(first_computed);) {
    const BlockPresence found = blocks[--block];
    sources[block] = found.on_gpu ? Source::kGpu : found.below ? Source::kCpu : Source::kCompute;
    if (sources[block] != Source::kCompute) continue;
    first_computed = block * page_size_;
    ++missing;
  }
  RequestCost cost = Price(request, sources);
  // Only Begin asks the store. Until then hope for a hit, so that nobody is shed for a guess.
  if (has_remote_ && missing > 0) {
    cost.load_pages += missing;
    cost.seconds -= std::exchange(cost.history_seconds, 0);
  }
  return cost;
}

RequestCost Pricer::OfStep(const PreparedRequest& request, const Plan& plan) const {
  RequestCost cost = Price(request, plan.sources);
  cost.load_seconds = plan.load_seconds;
  // Blocks from another GPU count as gpu hits, and still take time to arrive.
  if (plan.loading) cost.load_pages = std::max<int64_t>(cost.load_pages, 1);
  return cost;
}

RequestCost Pricer::Price(const PreparedRequest& request, std::span<const Source> sources) const {
  const ComputeMeter& meter = runner_.meter();
  const int32_t tokens = request.history_tokens;
  const ComputeCost compute =
      meter.Cost(meter.Flops({}, tokens, request.candidates)).value_or(ComputeCost());
  RequestCost cost = {.fixed_seconds = meter.Cost(0).value_or(ComputeCost()).other_seconds,
                      .tokens = static_cast<int64_t>(request.candidates)};
  cost.seconds = std::max(compute.other_seconds - cost.fixed_seconds, 0.0);
  double loaded_seconds = 0;
  for (int32_t page = 0; page * page_size_ < tokens; ++page) {
    const TokenRange range = {page * page_size_, std::min((page + 1) * page_size_, tokens)};
    const Source source = page < std::ssize(sources) ? sources[page] : Source::kCompute;
    if (source == Source::kCompute) {
      cost.history_seconds += compute.Seconds(range);
      cost.new_tokens += range.end - range.begin;
    } else if (source != Source::kGpu && source != Source::kUnread) {
      ++cost.load_pages;
      loaded_seconds += compute.Seconds(range);
    }
  }
  const int64_t restored = restores_ ? cost.load_pages * page_size_ : 0;
  cost.tokens += cost.new_tokens + restored;
  cost.seconds +=
      cost.history_seconds + compute.restore_seconds_per_token * static_cast<double>(restored);
  if (may_recompute_) cost.recompute_seconds = loaded_seconds;
  return cost;
}

}  // namespace reckv::serving
