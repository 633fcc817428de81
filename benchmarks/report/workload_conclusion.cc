// What a workload's figures come to.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "benchmarks/report/conclusion.h"
#include "benchmarks/report/table.h"

namespace reckv::bench {
namespace {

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
  if (workload.simulation)
    return ConcludeOfSimulation(report.settings.workload, *workload.simulation);
  const WorkloadFacts& facts = workload.facts;
  return {absl::StrFormat("The workload has %s requests of %s users, with %s events.",
                          Count(facts.requests), Count(facts.users), Count(facts.events))};
}

}  // namespace reckv::bench
