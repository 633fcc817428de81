#include "benchmarks/report/sections.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "benchmarks/report/charts.h"
#include "benchmarks/report/words.h"

namespace reckv::bench {
namespace {

// Okabe and Ito's, which most colour-blind readers can tell apart. In the order of kTokenSources.
constexpr std::array kColors = {"#009e73", "#0072b2", "#d55e00", "#cc79a7",
                                "#6e7781", "#e69f00", "#56b4e9"};
constexpr const char* kGrey = kColors[4];

Line& LineNamed(std::vector<Line>& lines, Line like) {
  const auto found = std::ranges::find(lines, like.name, &Line::name);
  return found != lines.end() ? *found : lines.emplace_back(std::move(like));
}

// A sentence for each line, on where it loses to no_cache.
std::string Verdicts(const LineChart& chart) {
  std::string text;
  for (const Line& line : chart.lines) {
    if (line.name == "no_cache") continue;
    std::vector<int64_t> losses;
    for (const Line::Point& point : line.points) {
      if (point.ringed) losses.push_back(std::llround(point.x));
    }
    absl::StrAppend(&text, line.name,
                    losses.empty() ? " pays at every length shown" : " does not pay at history ",
                    absl::StrJoin(losses, ", "), ". ");
  }
  return text;
}

std::string LatencyByScenario(const Report& report) {
  std::string html;
  for (const int batch_size : report.settings.batch_sizes) {
    LineChart chart = {
        absl::StrFormat("Median latency at batch size %d, on device %s", batch_size, report.device),
        "cached history (events)", "milliseconds"};
    for (const Row& row : report.rows) {
      if (row.point.batch_size != batch_size) continue;
      const std::optional<Source> tier = row.scenario.tier;
      Line& line =
          LineNamed(chart.lines, {row.label(), tier ? kColors[static_cast<size_t>(*tier)] : kGrey,
                                  tier && row.restore == "auto"});
      const double ms = Summarize(row.samples_ms).p50_ms;
      line.points.push_back({static_cast<double>(row.point.history_len), ms,
                             tier && (ms > row.uncached_ms || row.point.cached_tokens == 0)});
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
    chart.lines.front().points.push_back({x, Summarize(all).p50_ms});
    if (served.empty()) continue;
    const double with = Summarize(served).p50_ms;
    const double without = Summarize(uncached).p50_ms;
    LineNamed(chart.lines, {"checked requests", kColors[0], true})
        .points.push_back({x, with, with > without});
    LineNamed(chart.lines, {"the same with no_cache", kGrey, true}).points.push_back({x, without});
  }
  return Draw(std::move(chart)) + Paragraph(
                                      "A red ring marks where the cache does not pay: the checked "
                                      "requests were faster without it.");
}

std::string ProjectedLatency(const Simulation& simulation) {
  LineChart chart = {"Projected latency of a history that is loaded whole, from " +
                         std::string(simulation.costs.OriginName()) + " costs",
                     "history (tokens)",
                     "milliseconds (a projection)",
                     {{"no_cache", kGrey}}};
  for (const ProjectedLength& length : simulation.lengths) {
    const double x = length.tokens;
    chart.lines.front().points.push_back({x, length.uncached_ms});
    for (size_t tier = 0; tier < length.hit_ms.size(); ++tier) {
      const double ms = length.hit_ms[tier];
      LineNamed(chart.lines, {std::string(kTokenSources[tier].name) + "_hit", kColors[tier]})
          .points.push_back({x, ms, ms > length.uncached_ms});
    }
  }
  return Draw(chart) +
         Paragraph(Verdicts(chart) +
                   "A red ring marks where a hit stops paying; restore auto recomputes there.");
}

std::string LabelOf(const SimulatedPoint& point, Source swept) {
  return absl::StrCat(std::string(InfoOf(swept).name), " ", Bytes(point.size_gb(swept)),
                      point.series.empty() ? "" : ", ", point.series);
}

// One line of the run's results, whichever kind of run it was.
struct ResultLine {
  std::string label;
  double mean_ms = 0;
  double stall_ms = 0;
  double queued_ms = 0;
  TokenCounts tokens;
  size_t samples = 1;           // That `tokens` is the sum of.
  int group = 0;                // One for each point of a sweep.
  bool for_comparison = false;  // A time with no cache, which has no tokens.
};

std::vector<ResultLine> ScenarioEntries(const Report& report) {
  const bool one_point = report.rows.front().point == report.rows.back().point;
  std::vector<ResultLine> entries;
  int group = -1;
  const Point* point = nullptr;
  for (const Row& row : report.rows) {
    const std::string where = one_point
                                  ? ""
                                  : absl::StrFormat(", history %d, batch %d", row.point.history_len,
                                                    row.point.batch_size);
    if (point == nullptr || *point != row.point) {
      point = &row.point;
      ++group;
    }
    entries.push_back({row.label() + where, Summarize(row.samples_ms).mean_ms, row.stall_ms(), 0,
                       row.tokens, row.samples_ms.size(), group});
  }
  return entries;
}

std::vector<ResultLine> ReplayEntries(const Replay& replay) {
  std::vector<ResultLine> entries = {
      {"with the cache", replay.latency.mean_ms, replay.stall_ms, replay.queued_ms, replay.tokens}};
  if (replay.checked_requests == 0) return entries;
  ResultLine uncached = {
      .label = absl::StrFormat("no cache (%d of the requests)", replay.checked_requests),
      .for_comparison = true};
  for (const Replay::Timing& timing : replay.timings)
    uncached.mean_ms += timing.uncached_ms.value_or(0) / replay.checked_requests;
  entries.insert(entries.begin(), uncached);
  return entries;
}

// In order of size, within each series.
std::vector<ResultLine> SimulationEntries(const Simulation& simulation) {
  std::vector<SimulatedPoint> points = simulation.points;
  if (points.back().series.empty()) {
    std::ranges::stable_sort(
        points, {}, [&](const SimulatedPoint& point) { return point.size_gb(simulation.swept); });
  }
  std::vector<ResultLine> entries = {
      {.label = "no cache", .mean_ms = points.front().uncached_mean_ms, .for_comparison = true}};
  for (const SimulatedPoint& point : points) {
    entries.push_back(
        {LabelOf(point, simulation.swept), point.latency.mean_ms, point.stall_ms, 0, point.tokens});
  }
  return entries;
}

std::string TimeSpent(const std::vector<ResultLine>& entries, bool simulated) {
  BarChart chart = {simulated ? "Projected mean time of a request" : "Mean time of a request",
                    "ms",
                    false,
                    {{"computing, and all else", kGrey}, {"waiting for loads", kColors[2]}}};
  if (entries.back().queued_ms > 0) chart.parts.push_back({"queued", kColors[5]});
  for (const ResultLine& entry : entries) {
    chart.bars.push_back(
        {entry.label,
         {entry.mean_ms - entry.stall_ms - entry.queued_ms, entry.stall_ms, entry.queued_ms},
         entry.group});
    chart.bars.back().values.resize(chart.parts.size());
  }
  return Draw(chart) +
         (entries.back().group > 0 ? Paragraph("Each group has a scale of its own.") : "");
}

std::string TokensByTier(const std::vector<ResultLine>& entries, bool simulated) {
  BarChart chart = {std::string(simulated ? "Simulated history" : "History") +
                        " tokens, by where their K and V came from",
                    "tokens", true};
  for (const TokenSource& source : kTokenSources)
    chart.parts.push_back({source.in_words, kColors[chart.parts.size()]});
  for (const ResultLine& entry : entries) {
    if (entry.for_comparison) continue;
    BarChart::Bar& bar = chart.bars.emplace_back(BarChart::Bar{entry.label, {}, entry.group});
    for (const TokenSource& source : kTokenSources)
      bar.values.push_back(Share(entry.tokens.*source.tokens, entry.samples));
  }
  return Draw(chart);
}

std::string HitRateByCapacity(const Simulation& simulation, const Demand& demand) {
  const Source swept = simulation.swept;
  LineChart chart = {.title = "Simulated share of history tokens reused",
                     .x_label = absl::StrCat("size of ", InfoOf(swept).in_words),
                     .y_label = "hit rate",
                     .x_in_gib = true,
                     .y_in_percent = true};
  for (const SimulatedPoint& point : simulation.points) {
    const char* color = kColors[(chart.lines.size() + 1) % kColors.size()];
    LineNamed(chart.lines, {point.series.empty() ? "hit rate" : point.series, color})
        .points.push_back({point.size_gb(swept), 100 * HitRate(point.tokens, demand),
                           simulation.advice && &point == &simulation.points.back()});
  }
  const auto [least, most] = std::ranges::minmax(
      simulation.points, {}, [&](const SimulatedPoint& point) { return point.size_gb(swept); });
  const std::array ends = {least.size_gb(swept), most.size_gb(swept)};
  const auto add_level = [&](const char* name, const char* color, double share) {
    chart.lines.push_back(
        {name, color, true, {{ends[0], 100 * share}, {ends[1], 100 * share}}, /*marked=*/false});
  };
  add_level("what the workload allows", kGrey, Share(demand.reusable_tokens, demand.tokens));
  if (simulation.advice) add_level("the target", kColors[2], simulation.advice->target_hit_rate);

  std::vector<std::string> fixed;
  for (const Source tier : kCacheTiers) {
    const double size = simulation.points.front().size_gb(tier);
    const auto same = [&](const SimulatedPoint& point) { return point.size_gb(tier) == size; };
    if (tier != swept && size > 0 && std::ranges::all_of(simulation.points, same))
      fixed.push_back(absl::StrCat(InfoOf(tier).in_words, " has ", Bytes(size)));
  }
  return Heading("Hit rate against capacity") + Draw(std::move(chart)) +
         Paragraph((fixed.empty() ? "" : "At every point, " + ListOf(fixed) + ". ") +
                   (simulation.advice ? "The ring marks the least that will do." : ""));
}

std::string LatencyByLoad(double slo_ms, const SloSearch& slo) {
  LineChart chart = {"Latency under Poisson arrivals", "requests a second", "milliseconds"};
  Line limit = {absl::StrFormat("the limit, %g ms", slo_ms), kColors[2], true};
  for (const LoadCurve* curve : {&slo.cached, &slo.uncached}) {
    const std::string name = curve == &slo.cached ? "with the cache" : "no_cache";
    const char* const color = curve == &slo.cached ? kColors[1] : kGrey;
    Line tail = {name + ", p99", color};
    Line median = {name + ", p50", color, true};
    for (const LoadTrial& trial : curve->trials) {
      tail.points.push_back({trial.rate, trial.latency.p99_ms, !trial.within_slo});
      median.points.push_back({trial.rate, trial.latency.p50_ms});
      limit.points.push_back({trial.rate, slo_ms});
    }
    chart.lines.insert(chart.lines.end(), {tail, median});
  }
  const auto [lowest, highest] = std::ranges::minmax(limit.points, {}, &Line::Point::x);
  limit.points = {lowest, highest};
  limit.marked = false;
  chart.lines.push_back(std::move(limit));
  return Heading("Latency against load") + Draw(std::move(chart)) +
         Paragraph("A red ring marks a rate at which the p99 is over the limit.");
}

}  // namespace

std::vector<std::string> ChartSections(const Report& report) {
  const std::string by_length = Heading("Latency against history length");
  const auto time_spent = [](const std::vector<ResultLine>& entries, bool simulated = false) {
    return Heading("Where the time went") + TimeSpent(entries, simulated);
  };
  const auto by_tier = [](const std::vector<ResultLine>& entries, bool simulated = false) {
    return Heading("Tokens by tier") + TokensByTier(entries, simulated);
  };
  if (!report.workload) {
    const std::vector<ResultLine> entries = ScenarioEntries(report);
    std::vector sections = {time_spent(entries), by_length + LatencyByScenario(report),
                            by_tier(entries)};
    if (report.settings.history_lens.size() > 1) std::swap(sections[0], sections[1]);
    if (const std::optional<WorkloadReport>& example = report.example) {
      sections.push_back(
          HitRateByCapacity(example->simulation.value(), example->demand.value()) +
          Paragraph("The scenarios have no traffic, so this is an example: --simulate --data " +
                    example->source + ". Give --data or --trace for your own."));
    }
    return sections;
  }
  const WorkloadReport& workload = *report.workload;
  if (workload.slo) return {LatencyByLoad(report.settings.workload.slo_ms, *workload.slo)};
  std::vector<std::string> sections;
  if (workload.replay) {
    const std::vector<ResultLine> entries = ReplayEntries(*workload.replay);
    sections = {time_spent(entries), by_length + LatencyByLength(*workload.replay),
                by_tier(entries)};
  }
  if (!workload.simulation) return sections;
  sections.push_back(HitRateByCapacity(*workload.simulation, workload.demand.value()));
  if (workload.replay) return sections;
  const std::vector<ResultLine> entries = SimulationEntries(*workload.simulation);
  sections.insert(sections.end(), {time_spent(entries, true), by_tier(entries, true),
                                   by_length + ProjectedLatency(*workload.simulation)});
  return sections;
}

}  // namespace reckv::bench
