// A workload's results as people read them.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "benchmarks/report/table.h"

namespace reckv::bench {
namespace {

std::string ReplayLines(const Report& report, const Demand& demand, const Replay& replay) {
  const WorkloadSettings& settings = report.settings.workload;
  const TokenCounts& tokens = replay.tokens;
  const uint64_t ahead = replay.computed_ahead();
  std::string text =
      absl::StrFormat("Achieved %s (%s) were reused\n", Count(Reused(tokens, demand, ahead)),
                      Percent(HitRate(tokens, demand, ahead)));
  if (replay.prefetches) {
    text +=
        Labelled("Ahead",
                 absl::StrFormat("%s (%s) were computed by prefetches, %g ms before their requests",
                                 Count(ahead), Percent(Share(ahead, demand.tokens)),
                                 settings.prefetch_lead_ms)) +
        Labelled("Prefetch", OutcomesOf(*replay.prefetches));
  }
  text += Labelled("Tokens", SourcesOf(tokens, demand) +
                                 (replay.prefetches ? ", as the requests found them" : ""));
  text += LatencyLine(replay.latency, settings.rate > 0 ? ", with the time spent queued" : "");
  absl::StrAppendFormat(
      &text, "Served   %.1f requests/s over %.2f s, at concurrency %d, %s\n",
      replay.requests_per_s(), replay.seconds, settings.concurrency,
      settings.rate > 0 ? absl::StrFormat("offered %g/s", settings.rate) : "closed loop");
  if (replay.speed_up && replay.max_abs_error) {
    absl::StrAppendFormat(
        &text, "Checked  %d requests against no_cache: speed-up %.2fx%s, largest error %.2g\n",
        replay.checked_requests, *replay.speed_up, replay.prefetches ? " in latency alone" : "",
        *replay.max_abs_error);
  }
  return text;
}

std::string PrefetchLines(double lead_ms, const LoadCurve& curve) {
  std::vector<TableRow> lines = {
      {"requests/s", "computed ahead", "used", "late", "wasted", "dropped"}};
  for (const LoadTrial& trial : curve.trials) {
    if (!trial.prefetches) return "";
    const Prefetches& counts = *trial.prefetches;
    lines.push_back({Figure(trial.rate), Percent(trial.computed_ahead), Count(counts.used),
                     Count(counts.late), Count(counts.wasted), Count(counts.dropped)});
  }
  return absl::StrFormat("\nPrefetches, %g ms ahead. What they compute is not in the hit rate:\n%s",
                         lead_ms, Align(lines));
}

std::string SloLines(const WorkloadSettings& settings, const SloSearch& slo) {
  std::vector<TableRow> lines = {{"cache", "requests/s", "p50 ms", "p90 ms", "p99 ms", "hit rate",
                                  "requests", "within the limit"}};
  for (const LoadCurve* curve : {&slo.cached, &slo.uncached}) {
    for (const LoadTrial& trial : curve->trials) {
      TableRow& cells = lines.emplace_back(CellsOf(trial));
      cells.insert(cells.begin(), curve == &slo.cached ? "with" : "without");
    }
  }
  return absl::StrFormat(
      "Checked  %d requests against no_cache in each trial: largest error %.2g\n\n%s%s\n%s",
      slo.checked_requests, slo.max_abs_error, Align(lines),
      PrefetchLines(settings.prefetch_lead_ms, slo.cached), Wrap(kHowTrialsRun));
}

// Columns that would say the same on every line are left out.
std::string PointLines(const Demand& demand, const Simulation& simulation) {
  const std::vector<SimulatedPoint>& points = simulation.points;
  std::vector<TableRow> lines(points.size() + 1);
  const auto column = [&](const std::string& title, const auto& cell) {
    lines[0].push_back(title);
    for (size_t i = 0; i < points.size(); ++i) lines[i + 1].push_back(cell(points[i]));
  };
  using Of = const SimulatedPoint&;
  const auto any = [&](const auto& holds) { return std::ranges::any_of(points, holds); };
  if (any([&](Of point) { return point.options.eviction != points[0].options.eviction; })) {
    column("eviction", [](Of point) { return WordOf(point.options, "eviction"); });
  }
  std::vector<Source> tiers;
  for (const Source tier : kCacheTiers) {
    if (!any([&](Of point) { return point.size_gb(tier) > 0; })) continue;
    tiers.push_back(tier);
    const bool is_pool = tier == Source::kGpu && simulation.costs.on_cpu();
    column(is_pool ? "pool" : InfoOf(tier).name,
           [&](Of point) { return Bytes(point.size_gb(tier)); });
  }
  column("hit rate", [&](Of point) { return Percent(HitRate(point.tokens, demand)); });
  column("% by tier", [&](Of point) {
    return absl::StrJoin(tiers, "+", [&](std::string* text, Source tier) {
      absl::StrAppendFormat(text, "%.0f",
                            100 * Share(point.tokens.*InfoOf(tier).tokens, demand.tokens));
    });
  });
  column("saved", [](Of point) { return Percent(point.compute_saved); });
  if (std::ranges::count(tiers, Source::kSsd) > 0) {
    column("writes/day", [](Of point) { return Bytes(point.ssd_gb_per_day); });
  }
  column("*mean ms", [](Of point) { return Milliseconds(point.latency.mean_ms); });
  column("*p99 ms", [](Of point) { return Milliseconds(point.latency.p99_ms); });
  if (points.back().series == kAdvisedSeries) lines.back().front().insert(0, "advised: ");
  return Align(lines, {"*p99 ms", "% by tier", "saved"});
}

std::string SimulationLines(const Demand& demand, const Simulation& simulation) {
  std::vector<std::string> costs;
  std::vector<std::string> unknown;
  for (const CostField& field : kCostFields) {
    costs.push_back(
        absl::StrFormat("%s=%.4g", std::string(field.name), simulation.costs.*field.value));
    if (!simulation.costs.known.contains(field.name)) unknown.emplace_back(field.name);
  }
  std::string text =
      Labelled("Span", TimeSpan(simulation.seconds)) + "\nSimulated, under restore " +
      WordOf(simulation.points.front().options, "restore") +
      (simulation.advice.front().facts.releases == 0 ? ", with no new weights:\n" : ":\n") +
      PointLines(demand, simulation);
  if (const Advice& advice = simulation.advice.front(); !advice.plans.empty())
    absl::StrAppend(&text, "\n", kPlansTitle, ":\n", Align(PlanTable(advice)));
  return text +
         "\nThe hit rate is a share of the history tokens, and saved a share of their "
         "arithmetic.\n" +
         Wrap(absl::StrFormat(
                  "* A projection, not a measurement, from %s costs: --costs %s%s",
                  simulation.costs.OriginName(), absl::StrJoin(costs, ","),
                  unknown.empty() ? "" : " (round numbers stand in for " + ListOf(unknown) + ")"),
              2);
}

}  // namespace

std::string SourcesOf(const TokenCounts& tokens, const Demand& demand) {
  std::vector<std::string> sources;
  uint64_t unread = demand.tokens;
  for (const TokenSource& source : kTokenSources) {
    sources.push_back(
        absl::StrCat(source.name, " ", Percent(Share(tokens.*source.tokens, demand.tokens))));
    unread -= tokens.*source.tokens;
  }
  if (unread > 0)
    sources.push_back("beyond the attention window " + Percent(Share(unread, demand.tokens)));
  return absl::StrJoin(sources, ", ");
}

std::string LatencyLine(const Summary& latency, const char* remark) {
  return absl::StrFormat("Latency  mean %s, p50 %s, p90 %s, p99 %s, max %s ms%s\n",
                         Milliseconds(latency.mean_ms), Milliseconds(latency.p50_ms),
                         Milliseconds(latency.p90_ms), Milliseconds(latency.p99_ms),
                         Milliseconds(latency.max_ms), remark);
}

TableRow CellsOf(const LoadTrial& trial) {
  return {Figure(trial.rate),
          Milliseconds(trial.latency.p50_ms),
          Milliseconds(trial.latency.p90_ms),
          Milliseconds(trial.latency.p99_ms),
          Percent(trial.hit_rate),
          absl::StrCat(trial.requests),
          trial.within_slo ? "yes" : "no"};
}

std::string OutcomesOf(const Prefetches& prefetches) {
  return absl::StrFormat("%s used, %s late, %s wasted and %s dropped", Count(prefetches.used),
                         Count(prefetches.late), Count(prefetches.wasted),
                         Count(prefetches.dropped));
}

std::vector<TableRow> PlanTable(const Advice& advice) {
  std::vector<TableRow> lines = {
      {"tier", "size", "codec", "hit rate", "writes/day", "*hit ms", "*no cache ms", "*machines"}};
  for (const TierChoice& plan : advice.plans) {
    const SimulatedPoint& point = plan.point;
    lines.push_back({InfoOf(plan.tier).in_words, Bytes(point.size_gb(plan.tier)),
                     WordOf(point.options, "offload_codec"),
                     Percent(HitRate(point.tokens, advice.demand)), Bytes(point.ssd_gb_per_day),
                     Milliseconds(plan.hit.ms), Milliseconds(plan.hit.uncached_ms),
                     Figure(plan.machines)});
  }
  return lines;
}

std::string WorkloadTable(const Report& report, const WorkloadReport& workload) {
  const WorkloadFacts& facts = workload.facts;
  if (!workload.demand) {
    return absl::StrFormat(
        "events    %d\nusers     %d\nrequests  %d\ndigest    %s\n%s%s", facts.events, facts.users,
        facts.requests, facts.DigestText(),
        facts.skipped_rows > 0 ? absl::StrFormat("skipped   %d\n", facts.skipped_rows) : "",
        facts.release_hours > 0 ? absl::StrFormat("releases  %d\n", facts.releases) : "");
  }
  const Demand& demand = *workload.demand;
  const std::optional<ServerRun>& server = workload.server;
  std::string text = server                            ? ServerLine(*server)
                     : workload.replay || workload.slo ? MachineLines(report)
                                                       : Labelled("Model", report.model);
  text +=
      Labelled("Traffic",
               absl::StrFormat("%s requests of %s users, %s events%s", Count(facts.requests),
                               Count(facts.users), Count(facts.events),
                               server ? "" : "; a working set of " + Bytes(demand.working_set_gb)));
  if (facts.skipped_rows > 0)
    text += Labelled("Skipped", Count(facts.skipped_rows) + " of the log's rows");
  if (facts.calls_per_visit > 1)
    text += Labelled("Visits", Count(facts.calls_per_visit) + " of those requests each");
  if (const int replicas = report.settings.workload.replicas; replicas > 1)
    text += Labelled("Replicas", Count(replicas) + "; sizes and writes are those of one");
  if (facts.release_hours > 0) {
    text += Labelled("Releases",
                     absl::StrFormat("%s, one every %s; no block outlives its weights",
                                     Count(facts.releases), TimeSpan(3600 * facts.release_hours)));
  }
  if (workload.warmup_requests > 0) {
    text += Labelled("Warm-up", "the figures below leave out the first " +
                                    Count(workload.warmup_requests) + " requests");
  }
  absl::StrAppendFormat(&text, "Allowed  %s (%s) of %s history tokens can be reused%s\n",
                        Count(demand.reusable_tokens),
                        Percent(Share(demand.reusable_tokens, demand.tokens)), Count(demand.tokens),
                        server ? ", from an empty cache" : "");
  if (server) return text + ServerResultLines(report.settings.workload, workload);
  if (workload.slo) return text + SloLines(report.settings.workload, *workload.slo);
  if (workload.replay) return text + ReplayLines(report, demand, *workload.replay);
  return workload.simulation ? text + SimulationLines(demand, *workload.simulation) : text;
}

}  // namespace reckv::bench
