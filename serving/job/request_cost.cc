#include "serving/job/request_cost.h"

#include <algorithm>
#include <array>
#include <bit>

#include "base/hash.h"
#include "device/codec.h"
#include "hstu/backend/backend_choice.h"

namespace reckv::serving {
namespace {

// A turn is the time of a full batch of candidates after a history of this many tokens. Work that
// is shorter than the floor is not worth interrupting.
constexpr int32_t kUsualHistoryTokens = 2048;
constexpr double kShortestTurnSeconds = 4e-3;
// A batch cannot yield, so its requests may risk only so much more work than they are priced at.
constexpr double kLongestSurpriseInTurns = 4;
// On the host, a turn is a scan that is shared by as many users as gain from that.
constexpr double kTurnOverLoneScan = 6;
// Quicker work is done by the thread of the pass. A retrieval model's batches are the larger.
constexpr double kSlowRankingSeconds = 2e-3;
constexpr double kSlowRetrievalSeconds = 50e-6;

}  // namespace

Pricer::Pricer(const ModelCore& model, const KvCache* cache, const Options& options)
    : model_(model),
      runner_(model.loaded().runner()),
      page_size_(options.page_size),
      batch_tokens_(BatchTokens(options, runner_.devices().is_cpu())),
      audit_share_(options.audit_share),
      restores_(cache != nullptr && StoresInputs(cache->offload_codec())),
      may_recompute_(options.restore == Restore::kAuto),
      has_remote_(!options.remote_url.empty()),
      shares_prefixes_(cache != nullptr && cache->shares_prefixes()) {}

Pricer::Sources Pricer::SourcesOf(std::span<const BlockPresence> blocks) const {
  Sources sources(blocks.size(), Source::kUnread);
  // From the end, as far back as a window reaches from the first token that is computed.
  auto first_computed = static_cast<int32_t>(blocks.size()) * page_size_;
  for (auto block = static_cast<int32_t>(blocks.size());
       block > 0 && block * page_size_ > runner_.config().FirstKey(first_computed);) {
    const BlockPresence& found = blocks[--block];
    sources[block] = found.on_gpu ? Source::kGpu : found.below ? Source::kCpu : Source::kCompute;
    if (sources[block] == Source::kCompute) first_computed = block * page_size_;
  }
  return sources;
}

int32_t Pricer::CachedTokens(const Sources& sources) const {
  return static_cast<int32_t>(std::ssize(sources) - std::ranges::count(sources, Source::kCompute)) *
         page_size_;
}

RequestQueue::Arrival Pricer::AtArrival(const PreparedRequest& request,
                                        std::span<const BlockPresence> blocks) const {
  Sources sources = SourcesOf(blocks);
  const PassCosts costs = runner_.meter().costs();
  RequestQueue::Arrival arrival = {
      .cost = PricePass(costs, request, sources),
      .affinity = AffinityOf(blocks),
      .cached_tokens = CachedTokens(sources),
      .uncached_seconds = PricePass(costs, request, {}).pass.alone_seconds()};
  if (!blocks.empty() && arrival.cost.has_new_history()) {
    arrival.history =
        Hash64(std::as_bytes(std::span(request.cache_tokens)), shares_prefixes_ ? 0 : request.user);
  }
  if (has_remote_ || arrival.history) {
    std::ranges::replace(sources, Source::kCompute, has_remote_ ? Source::kRemote : Source::kGpu);
    const RequestCost if_cached = PricePass(costs, request, sources);
    arrival.pass_if_cached = if_cached.pass;
    // Followers wait for their leader's candidates too, so those must not be most of long work.
    if (if_cached.pass.size_class() > 0 && 2 * if_cached.pass.seconds > arrival.cost.pass.seconds)
      arrival.history.reset();
    // Only Begin asks the store. Until then hope for a hit, so that nobody is shed for a guess.
    if (has_remote_) arrival.cost = if_cached;
  }
  PriceFinish(request, arrival.cost);
  return arrival;
}

RequestCost Pricer::OfStep(const PreparedRequest& request, const Plan* plan) const {
  if (plan == nullptr) return PricePass(runner_.meter().costs(), request, {});
  RequestCost cost = PricePass(runner_.meter().costs(), request, plan->sources);
  cost.load_seconds = plan->load_seconds;
  // Blocks from another GPU count as gpu hits, and still take time to arrive.
  if (plan->loading) cost.load_pages = std::max<int64_t>(cost.load_pages, 1);
  return cost;
}

RequestCost Pricer::PricePass(const PassCosts& costs, const PreparedRequest& request,
                              std::span<const Source> sources) const {
  const int32_t tokens = request.history_tokens;
  const double candidate_seconds =
      costs.CandidateSeconds(tokens) * static_cast<double>(request.candidates);
  RequestCost cost;
  double seconds = candidate_seconds;
  double loaded_seconds = 0;
  const auto add = [&](Source source, TokenRange range) {
    if (source == Source::kCompute) {
      seconds += costs.history.Seconds(range);
      cost.new_tokens += range.end - range.begin;
    } else if (source != Source::kGpu && source != Source::kUnread) {
      loaded_seconds += costs.history.Seconds(range);
      cost.load_pages += (range.end - range.begin) / page_size_;
    }
  };
  const auto token_at = [&](auto page) {
    return static_cast<int32_t>(std::min<int64_t>((page - sources.begin()) * page_size_, tokens));
  };
  for (auto first = sources.begin(), end = first; first != sources.end(); first = end) {
    end = std::find_if(first, sources.end(), [&](Source source) { return source != *first; });
    add(*first, {token_at(first), token_at(end)});
  }
  add(Source::kCompute, {token_at(sources.end()), tokens});
  if (may_recompute_) cost.recompute_seconds = loaded_seconds;

  const auto restored = static_cast<double>(restores_ ? cost.load_pages * page_size_ : 0);
  seconds += costs.history.restore_seconds_per_token * restored;
  const double audit_seconds =
      audit_share_ > 0 && cost.new_tokens < tokens && request.candidates > 0
          ? costs.fixed_seconds + costs.history.Seconds({0, tokens}) + candidate_seconds
          : 0;
  seconds += audit_share_ * audit_seconds;
  const double rows = static_cast<double>(request.candidates + cost.new_tokens) + restored;
  const double turn =
      std::max(batch_tokens_ * costs.CandidateSeconds(kUsualHistoryTokens), kShortestTurnSeconds);
  cost.pass = {.fixed_seconds = costs.fixed_seconds,
               .seconds = seconds,
               .batch_share = std::max(std::max(rows, 1.0) / batch_tokens_, seconds / turn),
               .turn_seconds = turn};
  cost.may_grow = loaded_seconds + audit_seconds > kLongestSurpriseInTurns * turn;
  return cost;
}

void Pricer::PriceFinish(const PreparedRequest& request, RequestCost& cost) const {
  const auto [shared_seconds, seconds] = model_.FinishCostOf(request);
  const double turn = std::max(kTurnOverLoneScan * shared_seconds, kShortestTurnSeconds);
  cost.finish = {.fixed_seconds = shared_seconds,
                 .seconds = seconds,
                 .batch_share = seconds / turn,
                 .turn_seconds = turn};
  cost.finishes_apart =
      shared_seconds + seconds >
      (model_.description().retrieves ? kSlowRetrievalSeconds : kSlowRankingSeconds);
}

// A block in host memory counts for a little, on the devices that need not cross sockets for it.
Affinity Pricer::AffinityOf(std::span<const BlockPresence> blocks) const {
  constexpr double kNearWorth = 0.125;
  if (runner_.device_count() == 1) return {};
  const PassCosts costs = runner_.meter().costs();
  std::array<double, 64> saved = {};
  const auto alike = [](const BlockPresence& one, const BlockPresence& other) {
    return one.gpus == other.gpus && one.near_gpus == other.near_gpus;
  };
  for (size_t first = 0, end = 0; first < blocks.size(); first = end) {
    while (end < blocks.size() && alike(blocks[first], blocks[end])) ++end;
    const double seconds = costs.history.Seconds(
        {static_cast<int32_t>(first) * page_size_, static_cast<int32_t>(end) * page_size_});
    const BlockPresence& run = blocks[first];
    for (uint64_t left = run.gpus | run.near_gpus; left != 0; left &= left - 1) {
      const int device = std::countr_zero(left);
      saved[device] += seconds * ((run.gpus >> device & 1) != 0 ? 1 : kNearWorth);
    }
  }
  const auto devices = std::span(saved).first(std::min(runner_.device_count(), saved.size()));
  const auto [least, most] = std::ranges::minmax(devices);
  Affinity affinity = {.saved_seconds = most - least};
  for (size_t device = 0; most > least && device < devices.size(); ++device)
    affinity.devices |= uint64_t{devices[device] == most} << device;
  return affinity;
}

}  // namespace reckv::serving
