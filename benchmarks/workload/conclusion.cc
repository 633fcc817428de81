// What a workload's figures come to.
#include "benchmarks/report/conclusion.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "benchmarks/report/words.h"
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

std::string Ceiling(const Demand& demand) {
  return absl::StrFormat(
      "No cache can reuse more than %s of this traffic, since the rest is new or in histories too "
      "short to keep.",
      Percent(Share(demand.reusable_tokens, demand.tokens)));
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
      all_pay ? "" : " A real cache recomputes what does not pay, as --restore auto shows.");
}

std::string Wear(const Simulation& simulation) {
  const SimulatedPoint& point = simulation.points.back();
  std::string text =
      absl::StrFormat("The SSD takes %s of writes a day, which is %s times its size.",
                      Bytes(point.ssd_gb_per_day), Figure(point.ssd_drive_writes_per_day()));
  if (point.ssd_drive_writes_per_day() <= 1) {
    return text + " A drive rated for one drive write a day lasts its warranty.";
  }
  return text + absl::StrFormat(
                    " To last their warranty, drives rated for 1 drive write a day must hold %s, "
                    "and those rated for 3 "
                    "must hold %s; --ssd-write-gb-per-day trades hits for less wear.",
                    Bytes(point.ssd_gb_per_day),
                    Bytes(std::max(point.ssd_gb_per_day / 3, point.options.ssd_cache_gb)));
}

std::string CodecName(OffloadCodec codec) {
  return WordOf({.offload_codec = codec}, "offload_codec");
}

std::string CodecFinding(const Plan& plan) {
  const OffloadCodec chosen = plan.point.options.offload_codec;
  const auto scores = [](OffloadCodec codec) {
    return RoundingOf(codec) == OffloadCodec::kNone ? "exact" : "rounded";
  };
  std::vector<std::string> others;
  for (const Plan::Codec& other : plan.codecs) {
    if (other.codec == chosen) continue;
    others.push_back(absl::StrFormat("%s and %s a hit under %s (%s)", Bytes(other.size_gb),
                                     Latency(other.hit.ms), CodecName(other.codec),
                                     scores(other.codec)));
  }
  return absl::StrFormat(
      "Use offload_codec %s, whose scores are %s.%s", CodecName(chosen), scores(chosen),
      others.empty() ? "" : " It would be about " + absl::StrJoin(others, "; ") + ".");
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
  if (!simulation.own_times) {
    const double requests = workload.facts.requests - workload.warmup_requests;
    absl::StrAppend(&text, " Traffic is taken to be ",
                    Figure(simulation.scale * requests / simulation.seconds),
                    " requests a second.");
  }
  return text;
}

std::string FlagsOf(const SimulatedPoint& point) {
  std::string flags;
  for (const TierInfo& tier : kTiers) {
    absl::StrAppendFormat(&flags, "--%s-cache-gb %.10g ",
                          std::string(InfoOf(SourceOf(tier.tier)).name),
                          point.options.*tier.size_gb);
  }
  return flags + "--offload-codec " + CodecName(point.options.offload_codec);
}

void AddAdvice(const Simulation& simulation, const Advice& advice, const Demand& demand,
               const std::string& users, Conclusion& conclusion) {
  const Plan& plan = advice.best();
  const std::string target = Figure(100 * advice.target_hit_rate) + "%";
  conclusion.headline =
      plan.reaches
          ? absl::StrFormat("To reuse %s of the history tokens of %s, provide %s.", target, users,
                            SizesOf(plan.point))
          : absl::StrFormat("A hit rate of %s is out of reach for %s. The most is %s, with %s.",
                            target, users, Percent(HitRate(plan.point.tokens, demand)),
                            SizesOf(plan.point));
  if (!plan.hit.pays() && plan.point.size_gb(plan.tier) > 0)
    conclusion.headline += " But do not buy it: at these costs, recomputing is quicker.";
  if (plan.tier != Source::kGpu && plan.point.size_gb(plan.tier) > 0)
    conclusion.findings.push_back(CodecFinding(plan));
  const double link =
      plan.tier == Source::kSsd ? simulation.costs.ssd_gb_per_s : simulation.costs.remote_gb_per_s;
  if (plan.tier >= Source::kSsd && plan.read_gb_per_s > link) {
    conclusion.findings.push_back(
        absl::StrFormat("Reads from %s average %s a second, and one link gives %s, so spread the "
                        "tier over %s or more.",
                        InfoOf(plan.tier).in_words, Bytes(plan.read_gb_per_s), Bytes(link),
                        Figure(std::ceil(plan.read_gb_per_s / link))));
  }
  conclusion.next = "The flags for these tiers are " + FlagsOf(plan.point) + ".";
  if (plan.gpu_holds_one_history) {
    conclusion.next +=
        " That gpu tier holds just the longest history; multiply it by the requests that run at "
        "once.";
  }
  if (plan.point.remote_gb > 0) {
    conclusion.next += " Give the server " + Bytes(plan.point.remote_gb) + " for values.";
  }
}

Conclusion OfSimulation(const WorkloadReport& workload, const Demand& demand,
                        const Simulation& simulation) {
  if (demand.reusable_tokens == 0) {
    return {
        "Nothing in this traffic can be reused, so no cache would help.",
        {"No request shares prefix_cache_min_tokens tokens, in whole pages, with an earlier one."}};
  }
  const SimulatedPoint& point = simulation.points.back();
  const std::string users = Count(std::llround(workload.facts.users * simulation.scale)) + " users";
  Conclusion conclusion = {.findings = {LatencyFinding(point), WhichTiersPay(simulation)}};
  if (point.options.ssd_cache_gb > 0) conclusion.findings.push_back(Wear(simulation));
  if (simulation.advice) {
    AddAdvice(simulation, *simulation.advice, demand, users, conclusion);
  } else {
    conclusion.headline =
        absl::StrFormat("With %s, %s of the history tokens of %s would be reused.", SizesOf(point),
                        Percent(HitRate(point.tokens, demand)), users);
    conclusion.next =
        "Add --target-hit-rate 0.8 for the smallest tiers that reach it, and --scale-users N for "
        "your whole audience.";
  }
  conclusion.findings.push_back(
      Ceiling(demand) + (workload.warmup_requests == 0
                             ? " The cache starts empty; --warmup-requests shows a steady state."
                             : ""));
  conclusion.findings.push_back(Basis(workload, simulation));
  return conclusion;
}

Conclusion OfReplay(const Demand& demand, const Replay& replay) {
  std::string headline = absl::StrFormat("The cache reused %s of the history tokens",
                                         Percent(HitRate(replay.tokens, demand)));
  if (replay.speed_up)
    headline += ", and requests were " + Compared(*replay.speed_up) + " with no cache";
  return {headline + ".",
          {absl::StrFormat("Half of the requests took under %s, and 99%% under %s.",
                           Latency(replay.latency.p50_ms), Latency(replay.latency.p99_ms)),
           Ceiling(demand)}};
}

Conclusion OfSloSearch(double slo_ms, const SloSearch& slo) {
  const auto rate = [](const LoadCurve& curve) {
    return curve.rate > 0 ? Figure(curve.rate) + " requests a second" : "no rate that was tried";
  };
  Conclusion conclusion = {
      absl::StrFormat("The p99 is within %g ms at %s with the cache, and at %s without.", slo_ms,
                      rate(slo.cached), rate(slo.uncached)),
      {absl::StrFormat("With no limit on latency, the capacities are %s and %s requests a second.",
                       Figure(slo.cached.capacity), Figure(slo.uncached.capacity))}};
  if (slo.uncached.rate > 0) {
    conclusion.findings.push_back(absl::StrFormat("The cache serves %.2f times the rate.",
                                                  slo.cached.rate / slo.uncached.rate));
  }
  return conclusion;
}

}  // namespace

Conclusion Conclude(const Report& report, const WorkloadReport& workload) {
  if (workload.slo) return OfSloSearch(report.settings.workload.slo_ms, *workload.slo);
  if (workload.demand && workload.replay) return OfReplay(*workload.demand, *workload.replay);
  if (workload.demand && workload.simulation)
    return OfSimulation(workload, *workload.demand, *workload.simulation);
  const WorkloadFacts& facts = workload.facts;
  return {absl::StrFormat("The workload has %s requests of %s users, with %s events.",
                          Count(facts.requests), Count(facts.users), Count(facts.events))};
}

}  // namespace reckv::bench
