#include "benchmarks/sizing/simulator.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <future>

#include "base/machine.h"
#include "base/status.h"
#include "base/units.h"
#include "benchmarks/common/block_sizes.h"

namespace reckv::bench {
namespace {

// For a workload without times, unless --rate is given.
constexpr double kAssumedRate = 100;
constexpr double kDaySeconds = 86400;

bool HasSpan(const Traffic& traffic) {
  const std::vector<Visit>& visits = traffic.workload().visits;
  return traffic.workload().has_times && visits.back().seconds > visits[traffic.warmup()].seconds;
}

}  // namespace

Simulator::Simulator(const Traffic& traffic, const WorkloadSettings& settings, Costs costs)
    : traffic_(traffic),
      costs_(std::move(costs)),
      meter_(traffic.config()),
      scale_(settings.ScaleOf(traffic.workload())),
      rate_((settings.rate > 0 || HasSpan(traffic) ? settings.rate : kAssumedRate) / scale_),
      lead_seconds_(settings.prefetch_lead_ms / 1000),
      replicas_(settings.replicas) {
  for (size_t index = 0; index < traffic.workload().visits.size(); ++index) {
    const KeyedHistory history = traffic.HistoryOf(index);
    Replica& replica = replicas_[Mix(history.user) % replicas_.size()];
    replica.requests.push_back(index);
    // A shared block may have been seen on another replica only.
    replica.blocks += history.keys.size() -
                      (traffic.options().share_prefixes ? 0 : traffic.BlocksSeenBefore(index));
  }
}

uint64_t Simulator::SlotsNeeded(const Options& options) const {
  return std::min(traffic_.demand().AmpleBlocks(options.eviction),
                  std::ranges::max_element(replicas_, {}, &Replica::blocks)->blocks) +
         traffic_.demand().longest_pages;
}

double Simulator::SecondsAt(size_t request) const {
  return rate_ > 0 ? request / rate_ : traffic_.workload().visits[request].seconds;
}

double Simulator::seconds() const {
  const std::vector<Visit>& visits = traffic_.workload().visits;
  return HasSpan(traffic_) ? visits.back().seconds - visits[traffic_.warmup()].seconds
                           : counted_requests() / rate_;
}

double Simulator::log_rate() const {
  return HasSpan(traffic_) ? scale_ * counted_requests() / seconds() : 0;
}

double Simulator::Whole(double machines) const {
  return std::max(static_cast<double>(replicas()), std::ceil(machines - 1e-9));
}

double Simulator::ReadGiBPerSecond(Source tier, const SimulatedPoint& point) const {
  const double blocks = Share(point.tokens.*InfoOf(tier).tokens, point.options.page_size);
  return PerSecond(blocks * ToGiB(BlockBytesIn(tier, point.options)));
}

bool Simulator::Stores(const Options& options) const {
  return ConfigOf({options}).codec == options.offload_codec;
}

uint64_t Simulator::BlockBytesIn(Source tier, const Options& options) const {
  return BlockBytes(traffic_.config(), options, tier == Source::kGpu ? Tier::kGpu : Tier::kCpu);
}

double Simulator::AmpleGiB(Source tier, const Options& options) const {
  const double gib = ToGiB((SlotsNeeded(options) + 1) * BlockBytesIn(tier, options)) * scale_;
  return Typable(tier == Source::kGpu ? std::max(gib, LeastGpuGiB()) : gib);
}

double Simulator::LeastGpuGiB() const {
  return Typable(
      GiBFor(traffic_.config(), traffic_.options(), Tier::kGpu, traffic_.demand().longest_pages));
}

DryCache::Config Simulator::ConfigOf(const SimulatedPoint& point) const {
  DryCache::Config config =
      DryCache::Config::Of(point.options, LayoutFor(traffic_.config(), point.options), costs_,
                           SlotsNeeded(point.options));
  config.remote_blocks = FromGiB(point.remote_gb) / config.ssd_block_bytes;
  const uint64_t usable_pages = std::min(config.capacity.gpu, traffic_.demand().longest_pages);
  for (uint64_t* blocks :
       {&config.capacity.gpu, &config.capacity.cpu, &config.capacity.ssd, &config.remote_blocks}) {
    *blocks = static_cast<uint64_t>(std::min(*blocks / scale_, 1e18));
  }
  config.working_pages = usable_pages - std::min(usable_pages, config.capacity.gpu);
  return config;
}

ComputeCost Simulator::CostOf(int32_t history_tokens, uint32_t candidates,
                              OffloadCodec codec) const {
  const double candidate_flops =
      meter_.candidate_flops().Seconds({history_tokens, history_tokens + 1});
  const double seconds_per_flop = 1e-12 / costs_.tflops;
  return {
      meter_.history_flops().seconds_per_token * seconds_per_flop,
      meter_.history_flops().seconds_per_token_pair * seconds_per_flop,
      costs_.fixed_ms / 1000 + candidates * candidate_flops * seconds_per_flop,
      StoresInputs(codec) ? meter_.history_flops().restore_seconds_per_token * seconds_per_flop : 0,
      meter_.history_flops().window};
}

Result<size_t> Simulator::CountThreads(const std::vector<SimulatedPoint>& points) const {
  const uint64_t available = AvailableMemoryBytes();
  size_t threads = traffic_.options().threads;
  for (const SimulatedPoint& point : points) {
    if (FromGiB(point.options.gpu_cache_gb) < BlockBytesIn(Source::kGpu, point.options)) {
      return InvalidArgument("gpu_cache_gb is %g, too small for one block; raise it",
                             point.options.gpu_cache_gb);
    }
    const DryCache::Config config = ConfigOf(point);
    uint64_t bytes = sizeof(double) * traffic_.workload().visits.size();
    for (const uint64_t blocks :
         {config.capacity.gpu, config.capacity.cpu, config.capacity.ssd, config.remote_blocks}) {
      bytes += TierIndex::kBytesPerSlot * std::min(blocks, config.slots_needed);
    }
    if (bytes > available) {
      return ResourceExhausted(
          "the largest point's indexes need %.2f GiB of memory, but %.2f GiB is available; give "
          "smaller tiers, a larger page_size or --max-requests",
          ToGiB(bytes), ToGiB(available));
    }
    threads = std::min<size_t>(threads, available / bytes);
  }
  return threads;
}

// A prefetch takes the same blocks from the same tiers as its request would, only sooner. It leaves
// the last part of a page to the request.
void Simulator::WorkAhead(const KeyedHistory& history, const ComputeCost& cost,
                          DryCache::Outcome& outcome, SimulatedPoint& point) const {
  if (history.keys.empty()) return;
  const auto paged = static_cast<int32_t>(history.keys.size() * point.options.page_size);
  const double tokens = static_cast<double>(outcome.tokens.computed) - (history.tokens - paged);
  const double seconds =
      outcome.seconds - cost.other_seconds - cost.Seconds({paged, history.tokens});
  const double pass_seconds = tokens > 0 ? costs_.fixed_ms / 1000 : 0;
  const double done = std::clamp(Share(lead_seconds_ - pass_seconds, seconds), 0.0, 1.0);
  if (done == 0) return;
  outcome.seconds -= done * seconds;
  outcome.stall_seconds *= 1 - done;
  point.computed_ahead += std::llround(done * std::max(tokens, 0.0));
  point.work_ms += 1000 * (pass_seconds + done * seconds) / counted_requests();
}

void Simulator::Run(SimulatedPoint& point) const {
  point = {point.options, point.remote_gb, point.series};
  DryCache::Config config = ConfigOf(point);
  const uint64_t most_slots = config.slots_needed;
  Options options = point.options;
  options.ssd_write_gb_per_day /= scale_;
  const std::vector<Visit>& visits = traffic_.workload().visits;
  const size_t requests = counted_requests();
  std::vector<double> latencies_ms;
  latencies_ms.reserve(requests);
  double computed_seconds = 0;
  double history_seconds = 0;
  double other_seconds = 0;
  for (const Replica& replica : replicas_) {
    config.slots_needed = std::min(most_slots, replica.blocks + traffic_.demand().longest_pages);
    DryCache cache(options, config);
    for (const size_t index : replica.requests) {
      constexpr double kLatestSeconds = 200 * 365 * kDaySeconds;  // A Time holds 292 years.
      const std::chrono::duration<double> since(std::min(SecondsAt(index), kLatestSeconds));
      const KeyedHistory history = traffic_.HistoryOf(index);
      const ComputeCost cost = CostOf(history.tokens, visits[index].candidates, config.codec);
      DryCache::Outcome outcome =
          cache.Serve(history, cost, Time(std::chrono::duration_cast<Duration>(since)));
      if (index < traffic_.warmup()) continue;
      if (lead_seconds_ > 0) WorkAhead(history, cost, outcome, point);
      point.tokens += outcome.tokens;
      point.ssd_bytes_written += outcome.ssd_blocks_written * config.ssd_block_bytes;
      point.stall_ms += 1000 * outcome.stall_seconds / requests;
      latencies_ms.push_back(1000 * outcome.seconds);
      computed_seconds += outcome.compute_seconds;
      history_seconds += cost.Seconds({0, history.tokens});
      other_seconds += cost.other_seconds;
    }
  }
  point.compute_saved =
      Reused(point.tokens, traffic_.demand()) == 0 ? 0 : 1 - computed_seconds / history_seconds;
  point.ssd_gb_per_day = kDaySeconds * PerSecond(ToGiB(point.ssd_bytes_written));
  point.uncached_mean_ms = 1000 * (history_seconds + other_seconds) / requests;
  point.latency = Summarize(std::move(latencies_ms));
  point.work_ms += point.latency.mean_ms;
  // A CPU has no copy engine, so the cores that compute also store what they have computed.
  if (costs_.on_cpu() && options.cpu_cache_gb + options.ssd_cache_gb + point.remote_gb > 0) {
    const double blocks = Share(point.tokens.computed, options.page_size);
    point.work_ms += 1000 * blocks * config.links.bus.seconds_per_block / requests;
  }
}

ProjectedHit Simulator::ProjectHit(Source tier, Options options) const {
  constexpr size_t kSamples = 5000;
  options.restore = Restore::kLoad;
  DryCache::Config config = ConfigOf({options});
  config.slots_needed = 0;
  DryCache cache(options, config);
  const std::vector<Visit>& visits = traffic_.workload().visits;
  std::vector<uint32_t> hits;
  for (size_t index = traffic_.warmup(); index < visits.size(); ++index) {
    const int64_t tokens = int64_t{traffic_.BlocksSeenBefore(index)} * options.page_size;
    if (tokens > 0 && tokens >= options.prefix_cache_min_tokens) hits.push_back(index);
  }
  ProjectedHit mean;
  const size_t samples = std::min(hits.size(), kSamples);
  for (size_t sample = 0; sample < samples; ++sample) {
    const size_t index = hits[sample * hits.size() / samples];
    const KeyedHistory history = traffic_.HistoryOf(index);
    const ComputeCost cost = CostOf(history.tokens, visits[index].candidates, config.codec);
    const Route route = DryCache::kRoutes[static_cast<size_t>(tier)];
    mean.ms += 1000 *
               cache.Project(history, cost, route, traffic_.BlocksSeenBefore(index)).seconds /
               samples;
    mean.uncached_ms += 1000 * (cost.other_seconds + cost.Seconds({0, history.tokens})) / samples;
  }
  return mean;
}

std::vector<ProjectedLength> Simulator::ProjectLengths(const Options& options) const {
  DryCache::Config config = ConfigOf({options});
  const uint32_t candidates = traffic_.workload().visits.front().candidates;
  std::vector<ProjectedLength> lengths;
  for (int pages = 1;
       lengths.size() < 2 || static_cast<uint64_t>(pages) < 2 * traffic_.demand().longest_pages;
       pages *= 2) {
    ProjectedLength& length = lengths.emplace_back(ProjectedLength{pages * options.page_size});
    const ComputeCost cost = CostOf(length.tokens, candidates, config.codec);
    length.uncached_ms = 1000 * (cost.other_seconds + cost.Seconds({0, length.tokens}));
    for (size_t tier = 0; tier < length.hit_ms.size(); ++tier) {
      const Route route = DryCache::kRoutes[tier];
      config.links.fixed_compute_seconds =
          cost.other_seconds + (IsLoad(route) ? cost.restore_seconds_per_token * length.tokens : 0);
      const std::vector<RestoreItem> history(pages, {.compute_seconds = INFINITY, .route = route});
      length.hit_ms[tier] = 1000 * PlanRestore(config.links, history).seconds;
    }
  }
  return lengths;
}

void RunJobs(size_t count, size_t threads, const std::function<void(size_t)>& job) {
  std::atomic<size_t> next = 0;
  std::vector<std::future<void>> workers(std::min(count, threads));
  for (std::future<void>& worker : workers) {
    worker = std::async(std::launch::async, [&] {
      for (size_t i = 0; (i = next++) < count;) job(i);
    });
  }
  for (std::future<void>& worker : workers) worker.get();
}

double Typable(double gib) {
  if (gib <= 0) return 0;
  const double digits = 2 - std::floor(std::log10(gib));
  const double unit = std::pow(10, std::abs(digits));
  constexpr double kSlack = 1 - 1e-12;  // So that a size that is typable stays as it is.
  return digits > 0 ? std::ceil(gib * unit * kSlack) / unit : std::ceil(gib / unit * kSlack) * unit;
}

}  // namespace reckv::bench
