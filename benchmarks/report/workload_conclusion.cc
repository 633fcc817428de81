// What a workload's figures come to.
#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "benchmarks/report/conclusion.h"
#include "benchmarks/report/table.h"
#include "device/codec.h"

namespace reckv::bench {
namespace {

std::string SizesOf(const SimulatedPoint& point) {
  std::vector<std::string> sizes;
  for (const Source tier : kCacheTiers) {
    if (point.size_gb(tier) == 0) continue;
    sizes.push_back(absl::StrCat(Bytes(point.size_gb(tier)), tier == Source::kSsd ? " on " : " in ",
                                 InfoOf(tier).in_words));
  }
  return ListOf(sizes);
}

std::string Ceiling(const WorkloadFacts& facts, const Demand& demand) {
  const std::string most = Percent(Share(demand.reusable_tokens, demand.tokens));
  if (facts.releases > 0) {
    return absl::StrFormat(
        "With new weights every %s, no cache can reuse more than %s of this traffic. Without "
        "releases, it could reuse %s.",
        TimeSpan(3600 * facts.release_hours), most,
        Percent(Share(demand.reusable_tokens_without_releases, demand.tokens)));
  }
  return absl::StrFormat(
      "No cache can reuse more than %s of this traffic, since the rest is new or in histories too "
      "short to keep.%s",
      most, facts.release_hours > 0 ? " The traffic ends before the first release." : "");
}

std::string LatencyFinding(const SimulatedPoint& point) {
  return absl::StrFormat("A request would then take %s on average, against %s with no cache.",
                         Latency(point.latency.mean_ms), Latency(point.uncached_mean_ms));
}

std::string WhichTiersPay(const Simulation& simulation) {
  const SimulatedPoint& point = simulation.points.back();
  std::vector<std::string> times;
  bool all_pay = true;
  for (const Source tier : kCacheTiers) {
    if (point.size_gb(tier) == 0) continue;
    const ProjectedHit& hit = simulation.hits[static_cast<size_t>(tier)];
    times.push_back(absl::StrFormat("%s from %s (%s)", Latency(hit.ms), InfoOf(tier).in_words,
                                    hit.pays() ? "pays" : "does not pay"));
    all_pay &= hit.pays();
  }
  return absl::StrFormat(
      "A request that can hit takes %s to recompute, and %s.%s",
      Latency(simulation.hits.front().uncached_ms), ListOf(times),
      all_pay ? ""
              : " By default, a cache recomputes what does not pay, which lowers its hit rate.");
}

std::string Wear(const Simulation& simulation, double rate) {
  const SimulatedPoint& point = simulation.points.back();
  std::string text = absl::StrFormat(
      "At %s requests a second (%s), the SSD takes %s of writes a day, which is %s times its size.",
      Figure(rate), simulation.own_times ? "the log's own pace; --rate sets another" : "--rate",
      Bytes(point.ssd_gb_per_day), Figure(point.ssd_drive_writes_per_day()));
  if (point.ssd_drive_writes_per_day() <= 1)
    return text + " That is within a drive's usual rating of 1.";
  return text + absl::StrFormat(
                    " To last their warranty, drives rated for 1 drive write a day must hold %s, "
                    "and those rated for 3 must hold %s; --ssd-write-gb-per-day trades hits for "
                    "less wear.",
                    Bytes(point.ssd_gb_per_day),
                    Bytes(std::max(point.ssd_gb_per_day / 3, point.options.ssd_cache_gb)));
}

std::string CodecName(OffloadCodec codec) {
  return WordOf({.offload_codec = codec}, "offload_codec");
}

std::string CodecFinding(const TierChoice& plan) {
  const auto scores = [](OffloadCodec codec) {
    return RoundingOf(codec) == OffloadCodec::kNone ? "keeps scores exact"
                                                    : "changes scores slightly";
  };
  const OffloadCodec chosen = plan.point.options.offload_codec;
  std::string text =
      absl::StrFormat("Use offload_codec %s, which %s.", CodecName(chosen), scores(chosen));
  if (plan.codecs.empty()) return text;
  // The choice's counterpart: the smallest of all, or if that is it, the quickest exact one.
  TierChoice::Codec other = std::ranges::min(plan.codecs, {}, &TierChoice::Codec::size_gb);
  if (RoundingOf(chosen) != OffloadCodec::kNone) {
    other = std::ranges::min(plan.codecs, {}, [](const TierChoice::Codec& one) {
      return std::pair(RoundingOf(one.codec), one.hit.ms);
    });
  }
  if (other.codec == chosen) return text;
  return text + absl::StrFormat(
                    " With %s, which %s, the tier would need about %s, and a hit would take %s.",
                    CodecName(other.codec), scores(other.codec), Bytes(other.size_gb),
                    Latency(other.hit.ms));
}

std::string Basis(const WorkloadReport& workload, const Simulation& simulation) {
  const Costs& costs = simulation.costs;
  std::string text = "Hit rates are simulated, and times are projected from ";
  if (costs.origin == Costs::Origin::kMeasured) {
    text += "costs measured on this machine, on device " + costs.device + ".";
  } else {
    text += costs.origin == Costs::Origin::kStated ? "the stated costs."
                                                   : "round numbers that describe no machine.";
  }
  if (simulation.scale != 1) {
    absl::StrAppend(&text, " Sizes are scaled from the workload's ", Count(workload.facts.users),
                    " users.");
  }
  return text;
}

std::string FlagsOf(const SimulatedPoint& point) {
  std::string flags;
  for (const TierInfo& tier : kTiers) {
    absl::StrAppendFormat(&flags, "--%s-cache-gb %.10g ", InfoOf(SourceOf(tier.tier)).name,
                          point.options.*tier.size_gb);
  }
  return flags + "--offload-codec " + CodecName(point.options.offload_codec);
}

std::string AdviceHeadline(const Advice& advice, const Demand& demand, const std::string& users) {
  constexpr double kSmallGain = 0.1;
  const TierChoice& plan = advice.best();
  const std::string target = Figure(100 * advice.target_hit_rate) + "%";
  const std::string reached = Percent(HitRate(plan.point.tokens, demand));
  if (!plan.hit.pays() && plan.point.size_gb(plan.tier) > 0) {
    return absl::StrFormat(
        "At these costs, a larger cache does not pay. Reusing %s of the history tokens of %s would "
        "take %s, but recomputing is as quick.",
        reached, users, SizesOf(plan.point));
  }
  std::string headline =
      plan.reaches
          ? absl::StrFormat("To reuse %s of the history tokens of %s, provide %s.", target, users,
                            SizesOf(plan.point))
          : absl::StrFormat("A hit rate of %s is out of reach for %s. The most is %s, with %s.",
                            target, users, reached, SizesOf(plan.point));
  const double gain = 1 - Share(plan.point.latency.mean_ms, plan.point.uncached_mean_ms);
  if (gain <= 0) return headline + " But at these costs, requests would be no quicker.";
  return gain < kSmallGain
             ? headline + " But that saves only " + Percent(gain) + " of a request's time."
             : headline;
}

void AddAdvice(const Simulation& simulation, const TierChoice& plan, Conclusion& conclusion) {
  constexpr double kLargeGpuGiB = 128;
  constexpr double kLargeHostGiB = 2048;
  std::vector<std::string>& findings = conclusion.findings;
  const Options& options = plan.point.options;
  if (plan.tier != Source::kGpu && plan.point.size_gb(plan.tier) > 0)
    findings.push_back(CodecFinding(plan));
  if (options.gpu_cache_gb > kLargeGpuGiB || options.cpu_cache_gb > kLargeHostGiB) {
    findings.emplace_back(
        "That is more memory than one machine is likely to have. Divide the users, and these "
        "sizes, among replicas.");
  }
  if (plan.gpu_holds_one_history) {
    findings.emplace_back(
        "The gpu tier holds just the longest history. Multiply it by the number of requests that "
        "run at once.");
  }
  const double link =
      plan.tier == Source::kSsd ? simulation.costs.ssd_gb_per_s : simulation.costs.remote_gb_per_s;
  if (plan.tier >= Source::kSsd && plan.read_gb_per_s > link) {
    findings.push_back(
        absl::StrFormat("Reads from %s average %s a second, and one link gives %s, so spread the "
                        "tier over %s or more.",
                        InfoOf(plan.tier).in_words, Bytes(plan.read_gb_per_s), Bytes(link),
                        Figure(std::ceil(plan.read_gb_per_s / link))));
  }
  if (!plan.reaches && options.restore == Restore::kAuto) {
    findings.emplace_back(
        "Under restore auto, what is quicker to recompute does not count as a hit.");
  }
  conclusion.next = "The flags for these tiers are " + FlagsOf(plan.point) + ".";
  if (plan.point.remote_gb > 0)
    conclusion.next += " Give the server " + Bytes(plan.point.remote_gb) + " for values.";
}

Conclusion OfSimulation(const WorkloadReport& workload, const Demand& demand,
                        const Simulation& simulation) {
  if (demand.reusable_tokens == 0) {
    return {
        "Nothing in this traffic can be reused, so no cache would help.",
        {demand.reusable_tokens_without_releases > 0
             ? Ceiling(workload.facts, demand)
             : "No request shares prefix_cache_min_tokens tokens, in whole pages, with an earlier "
               "one."}};
  }
  const SimulatedPoint& point = simulation.points.back();
  const std::string users = Count(std::llround(workload.facts.users * simulation.scale), "user");
  Conclusion conclusion = {.findings = {LatencyFinding(point), WhichTiersPay(simulation)}};
  if (point.options.ssd_cache_gb > 0) {
    const double requests = workload.facts.requests - workload.warmup_requests;
    conclusion.findings.push_back(
        Wear(simulation, simulation.scale * requests / simulation.seconds));
  }
  if (simulation.advice) {
    conclusion.headline = AdviceHeadline(*simulation.advice, demand, users);
    AddAdvice(simulation, simulation.advice->best(), conclusion);
  } else {
    conclusion.headline =
        absl::StrFormat("With %s, %s of the history tokens of %s would be reused.", SizesOf(point),
                        Percent(HitRate(point.tokens, demand)), users);
    conclusion.next =
        absl::StrCat("Add --target-hit-rate 0.8 for the smallest tiers that reach it",
                     simulation.scale == 1 ? ", and --scale-users N for all your users." : ".");
  }
  conclusion.findings.push_back(
      Ceiling(workload.facts, demand) +
      (workload.warmup_requests == 0
           ? " The cache starts empty; --warmup-requests shows a steady state."
           : ""));
  conclusion.findings.push_back(Basis(workload, simulation));
  return conclusion;
}

std::string WorkAhead(const Prefetches& prefetches, double share) {
  return absl::StrFormat(
      "prefetches computed %s of the history tokens ahead. That is not reuse: it takes "
      "the device's spare time, and adds no capacity. Of the prefetches, there were %s.",
      Percent(share), OutcomesOf(prefetches));
}

Conclusion OfReplay(const WorkloadFacts& facts, const Demand& demand, const Replay& replay) {
  const uint64_t ahead = replay.computed_ahead();
  Conclusion conclusion = {
      absl::StrFormat("The cache reused %s of the history tokens",
                      Percent(HitRate(replay.tokens, demand, ahead))),
      {absl::StrFormat("Half of the requests took under %s, and 99%% under %s.",
                       Latency(replay.latency.p50_ms), Latency(replay.latency.p99_ms))}};
  if (replay.speed_up) {
    absl::StrAppend(&conclusion.headline, ", and requests were ", Compared(*replay.speed_up),
                    " with no cache",
                    replay.prefetches ? ", not counting the work done ahead" : "");
  }
  conclusion.headline += ".";
  if (replay.prefetches) {
    conclusion.findings.push_back("The " +
                                  WorkAhead(*replay.prefetches, Share(ahead, demand.tokens)));
  }
  conclusion.findings.push_back(Ceiling(facts, demand));
  return conclusion;
}

Conclusion OfSloSearch(double slo_ms, const SloSearch& slo) {
  Conclusion conclusion = {
      absl::StrFormat("The p99 is within %g ms at %s with the cache, and at %s without.", slo_ms,
                      RateWithinSlo(slo.cached), RateWithinSlo(slo.uncached)),
      {absl::StrFormat("With no limit on latency, the capacities are %s and %s requests a second.",
                       Figure(slo.cached.capacity), Figure(slo.uncached.capacity))}};
  if (slo.uncached.rate > 0) {
    conclusion.findings.push_back(absl::StrFormat("The cache serves %.2f times the rate.",
                                                  slo.cached.rate / slo.uncached.rate));
  }
  // The trials rise, so this is the one that met the limit, or else the slowest.
  const LoadTrial& trial =
      *std::ranges::lower_bound(slo.cached.trials, slo.cached.rate, {}, &LoadTrial::rate);
  if (trial.prefetches) {
    conclusion.findings.push_back("At " + Figure(trial.rate) + " requests a second, " +
                                  WorkAhead(*trial.prefetches, trial.computed_ahead));
  }
  return conclusion;
}

}  // namespace

std::string RateWithinSlo(const LoadCurve& curve) {
  return curve.rate > 0 ? Figure(curve.rate) + " requests a second" : "no rate that was tried";
}

Conclusion Conclude(const Report& report, const WorkloadReport& workload) {
  if (workload.server) return ConcludeOfServer(report.settings.workload, workload);
  if (workload.slo) {
    Conclusion conclusion = OfSloSearch(report.settings.workload.slo_ms, *workload.slo);
    if (workload.facts.release_hours > 0)
      conclusion.findings.push_back(Ceiling(workload.facts, workload.demand.value()));
    return conclusion;
  }
  if (workload.demand && workload.replay)
    return OfReplay(workload.facts, *workload.demand, *workload.replay);
  if (workload.demand && workload.simulation)
    return OfSimulation(workload, *workload.demand, *workload.simulation);
  const WorkloadFacts& facts = workload.facts;
  return {absl::StrFormat("The workload has %s requests of %s users, with %s events.",
                          Count(facts.requests), Count(facts.users), Count(facts.events))};
}

}  // namespace reckv::bench
