#include "benchmarks/report/sections.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "benchmarks/report/charts.h"
#include "benchmarks/report/table.h"

namespace reckv::bench {
namespace {

// Okabe and Ito's, which most colour-blind readers can tell apart. In the order of kTokenSources.
constexpr std::array kColors = {"#009e73", "#0072b2", "#d55e00", "#cc79a7",
                                "#6e7781", "#e69f00", "#56b4e9"};
constexpr const char* kGrey = kColors[4];
constexpr const char* kLatencyHeading = "Latency against history length";

Curve& CurveNamed(std::vector<Curve>& curves, Curve like) {
  const auto found = std::ranges::find(curves, like.name, &Curve::name);
  return found != curves.end() ? *found : curves.emplace_back(std::move(like));
}

// A sentence for each curve, on where it loses to no_cache.
std::string Verdicts(const LineChart& chart) {
  std::string text;
  for (const Curve& curve : chart.curves) {
    if (curve.name == "no_cache") continue;
    std::vector<int64_t> losses;
    for (const Curve::Point& point : curve.points) {
      if (point.ringed) losses.push_back(std::llround(point.x));
    }
    absl::StrAppend(&text, curve.name,
                    losses.empty() ? " pays at every length shown" : " does not pay at history ",
                    absl::StrJoin(losses, ", "), ". ");
  }
  return text;
}

std::string LatencyByScenario(const Report& report) {
  std::string html = Heading(kLatencyHeading);
  for (const int batch_size : report.settings.batch_sizes) {
    LineChart chart = {
        absl::StrFormat("Median latency at batch size %d, on device %s", batch_size, report.device),
        "cached history (events)", "milliseconds"};
    for (const Row& row : report.rows) {
      if (row.point.batch_size != batch_size) continue;
      const std::optional<Source> tier = row.scenario.tier;
      Curve& curve =
          CurveNamed(chart.curves, {row.label(), tier ? kColors[static_cast<size_t>(*tier)] : kGrey,
                                    tier && row.restore == "auto"});
      const double ms = row.median_ms();
      curve.points.push_back({static_cast<double>(row.point.history_len), ms,
                              tier && (ms > row.uncached_ms || !row.is_hit())});
    }
    html += Draw(chart) + Paragraph(Verdicts(chart));
  }
  return html + Paragraph(
                    "A red ring marks where a hit stops paying: it is slower than no_cache, or "
                    "nothing was cached. A list for --history-len adds points.");
}

// Requests are grouped by the power of two that their length rounds up to.
std::string LatencyByLength(const Replay& replay) {
  std::map<uint32_t, std::array<std::vector<double>, 3>> groups;
  for (const Replay::Timing& timing : replay.timings) {
    auto& [all, served, uncached] =
        groups[std::bit_ceil<uint32_t>(std::max(timing.history_tokens, 32))];
    all.push_back(timing.served_ms);
    if (!timing.uncached_ms) continue;
    served.push_back(timing.served_ms);
    uncached.push_back(*timing.uncached_ms);
  }
  LineChart chart = {"Median time to serve a request",
                     "history (tokens, up to)",
                     "milliseconds",
                     {{"all requests", kColors[1]}}};
  for (const auto& [tokens, group] : groups) {
    const auto& [all, served, uncached] = group;
    const double x = tokens;
    chart.curves.front().points.push_back({x, Median(all)});
    if (served.empty()) continue;
    const double with = Median(served);
    const double without = Median(uncached);
    CurveNamed(chart.curves, {"checked requests", kColors[0], true})
        .points.push_back({x, with, with > without});
    CurveNamed(chart.curves, {"the same with no_cache", kGrey, true})
        .points.push_back({x, without});
  }
  const bool compares = chart.curves.size() > 1;
  return Heading(kLatencyHeading) + Draw(std::move(chart)) +
         (compares ? Paragraph("A red ring marks where the cache does not pay: the checked "
                               "requests were faster without it.")
                   : "");
}

std::string ProjectedLatency(const Simulation& simulation) {
  LineChart chart = {"Projected latency of a history that is loaded whole, from " +
                         std::string(simulation.costs.OriginName()) + " costs",
                     "history (tokens)",
                     "milliseconds (a projection)",
                     {{"no_cache", kGrey}}};
  for (const ProjectedLength& length : simulation.lengths) {
    const double x = length.tokens;
    chart.curves.front().points.push_back({x, length.uncached_ms});
    for (size_t tier = simulation.costs.on_cpu() ? 1 : 0; tier < length.hit_ms.size(); ++tier) {
      const double ms = length.hit_ms[tier];
      CurveNamed(chart.curves, {std::string(kTokenSources[tier].name) + "_hit", kColors[tier]})
          .points.push_back({x, ms, ms > length.uncached_ms});
    }
  }
  return Heading(kLatencyHeading) + Draw(chart) +
         Paragraph(Verdicts(chart) +
                   "A red ring marks where a hit stops paying; restore auto recomputes there.");
}

std::string LabelOf(const SimulatedPoint& point, Source swept) {
  return absl::StrCat(InfoOf(swept).name, " ", Bytes(point.size_gb(swept)),
                      point.series.empty() ? "" : ", ", point.series);
}

// One bar of the run's results, whichever kind of run it was.
struct BarEntry {
  std::string label;
  double mean_ms = 0;
  double stall_ms = 0;
  double queued_ms = 0;
  TokenCounts tokens;
  size_t samples = 1;           // That `tokens` is the sum of.
  int group = 0;                // One for each point of a sweep.
  bool for_comparison = false;  // A time with no cache, which has no tokens.
};

std::vector<BarEntry> ScenarioEntries(const Report& report) {
  const bool one_point = report.rows.front().point == report.rows.back().point;
  std::vector<BarEntry> entries;
  int group = 0;
  const SweepPoint* point = &report.rows.front().point;
  for (const Row& row : report.rows) {
    const std::string where = one_point
                                  ? ""
                                  : absl::StrFormat(", history %d, batch %d", row.point.history_len,
                                                    row.point.batch_size);
    if (*std::exchange(point, &row.point) != row.point) ++group;
    entries.push_back({row.label() + where, Summarize(row.samples_ms).mean_ms, row.stall_ms(), 0,
                       row.tokens, row.samples_ms.size(), group});
  }
  return entries;
}

std::vector<BarEntry> ReplayEntries(const Replay& replay) {
  std::vector<BarEntry> entries = {
      {"with the cache", replay.latency.mean_ms, replay.stall_ms, replay.queued_ms, replay.tokens}};
  if (!replay.speed_up) return entries;
  BarEntry uncached = {
      .label = absl::StrFormat("no cache (%d of the requests)", replay.checked_requests),
      .for_comparison = true};
  for (const Replay::Timing& timing : replay.timings)
    uncached.mean_ms += timing.uncached_ms.value_or(0) / replay.checked_requests;
  entries.insert(entries.begin(), uncached);
  return entries;
}

// In order of size, within each series.
std::vector<BarEntry> SimulationEntries(const Simulation& simulation) {
  std::vector<SimulatedPoint> points = simulation.points;
  if (points.back().series.empty()) {
    std::ranges::stable_sort(
        points, {}, [&](const SimulatedPoint& point) { return point.size_gb(simulation.swept); });
  }
  std::vector<BarEntry> entries = {
      {.label = "no cache", .mean_ms = points.front().uncached_mean_ms, .for_comparison = true}};
  for (const SimulatedPoint& point : points) {
    entries.push_back(
        {LabelOf(point, simulation.swept), point.latency.mean_ms, point.stall_ms, 0, point.tokens});
  }
  return entries;
}

std::string TimeSpent(const std::vector<BarEntry>& entries, bool simulated = false) {
  BarChart chart = {simulated ? "Projected mean time of a request" : "Mean time of a request",
                    "ms",
                    false,
                    {{"computing, and all else", kGrey}, {"waiting for loads", kColors[2]}}};
  if (entries.back().queued_ms > 0) chart.parts.push_back({"queued", kColors[5]});
  for (const BarEntry& entry : entries) {
    chart.bars.push_back(
        {entry.label,
         {entry.mean_ms - entry.stall_ms - entry.queued_ms, entry.stall_ms, entry.queued_ms},
         entry.group});
    chart.bars.back().values.resize(chart.parts.size());
  }
  return Heading("Where the time went") + Draw(chart) +
         (entries.back().group > 0 ? Paragraph("Each group has a scale of its own.") : "");
}

std::string TokensByTier(const std::vector<BarEntry>& entries, bool simulated = false) {
  BarChart chart = {std::string(simulated ? "Simulated history" : "History") +
                        " tokens, by where their K and V came from",
                    "tokens", true};
  for (const TokenSource& source : kTokenSources)
    chart.parts.push_back({source.in_words, kColors[chart.parts.size()]});
  for (const BarEntry& entry : entries) {
    if (entry.for_comparison) continue;
    BarChart::Bar& bar = chart.bars.emplace_back(BarChart::Bar{entry.label, {}, entry.group});
    for (const TokenSource& source : kTokenSources)
      bar.values.push_back(Share(entry.tokens.*source.tokens, entry.samples));
  }
  return Heading("Tokens by tier") + Draw(chart);
}

std::string PrefetchesByOutcome(const Prefetches& prefetches) {
  BarChart chart = {
      "Prefetches, by what became of them",
      "prefetches",
      true,
      {{"used", kColors[0]}, {"late", kColors[5]}, {"wasted", kColors[2]}, {"dropped", kGrey}},
      {{"announced"}}};
  for (const uint64_t count :
       {prefetches.used, prefetches.late, prefetches.wasted, prefetches.dropped})
    chart.bars.front().values.push_back(count);
  return Heading("Work done ahead") + Draw(chart) +
         Paragraph("Prefetches computed " + Count(prefetches.computed_tokens, "token") +
                   ". The charts above leave out the time that this took, and show those tokens in "
                   "the tier where a request found them.");
}

std::string HitRateByCapacity(const Simulation& simulation, const Demand& demand) {
  const Source swept = simulation.swept;
  LineChart chart = {.title = "Simulated share of history tokens reused",
                     .x_label = absl::StrCat("size of ", InfoOf(swept).in_words),
                     .y_label = "hit rate",
                     .x_in_gib = true,
                     .y_in_percent = true};
  for (const SimulatedPoint& point : simulation.points) {
    const char* color = kColors[(chart.curves.size() + 1) % kColors.size()];
    CurveNamed(chart.curves, {point.series.empty() ? "hit rate" : point.series, color})
        .points.push_back({point.size_gb(swept), 100 * HitRate(point.tokens, demand),
                           point.series == kAdvisedSeries});
  }
  const auto [least, most] = std::ranges::minmax(
      simulation.points, {}, [&](const SimulatedPoint& point) { return point.size_gb(swept); });
  const std::array ends = {least.size_gb(swept), most.size_gb(swept)};
  const auto add_level = [&](const char* name, const char* color, double share) {
    chart.curves.push_back(
        {name, color, true, {{ends[0], 100 * share}, {ends[1], 100 * share}}, /*marked=*/false});
  };
  add_level("what the workload allows", kGrey, Share(demand.reusable_tokens, demand.tokens));
  if (demand.reusable_tokens_without_releases > demand.reusable_tokens) {
    add_level("and without releases", kColors[0],
              Share(demand.reusable_tokens_without_releases, demand.tokens));
  }

  std::vector<std::string> fixed;
  for (const Source tier : kCacheTiers) {
    const double size = simulation.points.front().size_gb(tier);
    const auto same = [&](const SimulatedPoint& point) { return point.size_gb(tier) == size; };
    if (tier != swept && size > 0 && !(tier == Source::kGpu && simulation.costs.on_cpu()) &&
        std::ranges::all_of(simulation.points, same))
      fixed.push_back(absl::StrCat(InfoOf(tier).in_words, " has ", Bytes(size)));
  }
  const bool frozen = !simulation.advice.empty() && simulation.advice.front().facts.releases == 0;
  return Heading(frozen ? "Hit rate against capacity, if the weights never change"
                        : "Hit rate against capacity") +
         Draw(std::move(chart)) +
         Paragraph((fixed.empty() ? "" : "At every point, " + ListOf(fixed) + ". ") +
                   (simulation.points.back().series == kAdvisedSeries ? "The ring marks the advice."
                                                                      : ""));
}

std::string LatencyByLoad(double slo_ms, const SloSearch& slo) {
  LineChart chart = {"Latency under Poisson arrivals", "requests a second", "milliseconds"};
  Curve limit = {absl::StrFormat("the limit, %g ms", slo_ms), kColors[2], true};
  for (const LoadCurve* curve : {&slo.cached, &slo.uncached}) {
    if (curve->trials.empty()) continue;
    const std::string name = curve == &slo.cached ? "with the cache" : "no_cache";
    const char* const color = curve == &slo.cached ? kColors[1] : kGrey;
    Curve tail = {name + ", p99", color};
    Curve median = {name + ", p50", color, true};
    for (const LoadTrial& trial : curve->trials) {
      tail.points.push_back({trial.rate, trial.latency.p99_ms, !trial.within_slo});
      median.points.push_back({trial.rate, trial.latency.p50_ms});
      limit.points.push_back({trial.rate, slo_ms});
    }
    chart.curves.insert(chart.curves.end(), {tail, median});
  }
  const auto [lowest, highest] = std::ranges::minmax(limit.points, {}, &Curve::Point::x);
  limit.points = {lowest, highest};
  limit.marked = false;
  chart.curves.push_back(std::move(limit));
  return Heading("Latency against load") + Draw(std::move(chart)) +
         Paragraph("A red ring marks a rate at which the p99 is over the limit.");
}

// The first line holds the titles.
std::string HtmlTable(const std::vector<TableRow>& lines) {
  std::string html = "<table>\n";
  for (const TableRow& cells : lines) {
    const char* const tag = &cells == &lines.front() ? "th" : "td";
    html += "<tr>";
    for (const std::string& cell : cells)
      absl::StrAppend(&html, "<", tag, ">", Escape(cell), "</", tag, ">");
    html += "</tr>\n";
  }
  return html + "</table>\n";
}

std::string Alternatives(const Advice& advice) {
  return advice.plans.empty() ? "" : Heading(kPlansTitle) + HtmlTable(PlanTable(advice));
}

std::string ScenarioSections(const Report& report) {
  const std::vector<BarEntry> entries = ScenarioEntries(report);
  const std::string time = TimeSpent(entries);
  const std::string latency = LatencyByScenario(report);
  std::string html = report.settings.history_lens.size() > 1 ? latency + time : time + latency;
  html += TokensByTier(entries);
  const std::optional<WorkloadReport>& example = report.example;
  if (!example) return html;
  return html + HitRateByCapacity(example->simulation.value(), example->demand.value()) +
         Paragraph("The scenarios have no traffic, so this is an example: --simulate --data " +
                   example->source + ". Give --data or --trace for your own.");
}

}  // namespace

// If one machine does in any case, what is left to compare is the time of a request.
std::string AnswerSection(const Simulation& simulation) {
  const Advice& first = simulation.advice.front();
  const bool counts = first.uncached_machines > 1;
  const std::string machines = absl::StrCat(simulation.costs.Noun(), "s");
  const double without = counts ? first.uncached_machines : first.choice.point.uncached_mean_ms;
  BarChart chart = {counts
                        ? absl::StrFormat("Projected %s for %s requests a second, before headroom",
                                          machines, Figure(simulation.rate))
                        : "Projected mean time of a request",
                    counts ? machines : "ms",
                    false,
                    {{"without RecKV", kGrey}, {"with RecKV", kColors[1]}},
                    {{"no cache", {without, 0}}}};
  for (const Advice& advice : simulation.advice) {
    if (&advice != &first && advice.facts.releases == 0) continue;
    const std::string label = "new weights: " + CadenceName(advice);
    if (!advice.pays && simulation.sizes_chosen) {
      chart.bars.push_back({label + " (will not pay)", {without, 0}});
    } else {
      chart.bars.push_back(
          {label, {0, counts ? advice.machines : advice.choice.point.latency.mean_ms}});
    }
  }
  return Draw(chart) + HtmlTable(AnswerTable(simulation)) +
         Paragraph("* marks a projection, and not a measurement.");
}

std::string ChartSections(const Report& report) {
  if (!report.workload) return ScenarioSections(report);
  const WorkloadReport& workload = *report.workload;
  if (workload.server && !workload.has_timed_answers()) return "";
  if (workload.slo) return LatencyByLoad(report.settings.workload.slo_ms, *workload.slo);
  const std::optional<Simulation>& simulation = workload.simulation;
  std::string hit_rate = simulation ? HitRateByCapacity(*simulation, workload.demand.value()) : "";
  if (const std::optional<Replay>& replay = workload.replay) {
    const std::vector<BarEntry> entries = ReplayEntries(*replay);
    const bool knows_waits = !workload.server || workload.server->compute_ms;
    return (knows_waits ? TimeSpent(entries) : "") + LatencyByLength(*replay) +
           TokensByTier(entries) +
           (replay->prefetches ? PrefetchesByOutcome(*replay->prefetches) : "") + hit_rate;
  }
  if (!simulation) return "";
  const std::vector<BarEntry> entries = SimulationEntries(*simulation);
  return hit_rate + Alternatives(simulation->advice.front()) +
         TimeSpent(entries, /*simulated=*/true) + TokensByTier(entries, /*simulated=*/true) +
         ProjectedLatency(*simulation);
}

}  // namespace reckv::bench
