// The table that people read.
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "benchmarks/report/conclusion.h"
#include "benchmarks/report/table.h"

namespace reckv::bench {
namespace {

Cells CellsOf(const Row& row) {
  const Summary summary = Summarize(row.samples_ms);
  const TokenCounts& tokens = row.tokens;
  const auto count = [&](uint64_t total) { return absl::StrFormat("%.0f", row.PerSample(total)); };
  return {row.label(),
          absl::StrCat(row.point.history_len),
          absl::StrCat(row.point.batch_size),
          Milliseconds(summary.mean_ms),
          Milliseconds(summary.min_ms),
          Milliseconds(summary.p50_ms),
          Milliseconds(summary.p99_ms),
          Milliseconds(summary.max_ms),
          absl::StrFormat("%.2fx", row.speed_up()),
          count(tokens.gpu + tokens.cpu + tokens.ssd + tokens.remote),
          count(tokens.computed)};
}

std::string ScenarioTable(const Report& report) {
  const Settings& settings = report.settings;
  std::vector<Cells> lines = {{"scenario", "history", "batch", "mean ms", "min ms", "p50 ms",
                               "p99 ms", "max ms", "speed-up", "reused", "computed"}};
  for (const Row& row : report.rows) lines.push_back(CellsOf(row));
  return MachineLines(report) +
         Labelled("Request",
                  absl::StrFormat("%d appended events, %d candidates; %d timed after %d warm-up",
                                  settings.append_history_len, settings.num_candidates,
                                  settings.timed_iters, settings.warmup_iters)) +
         '\n' + Align(lines, {"min ms", "max ms"}) + '\n' +
         Wrap(
             absl::StrCat("history is in events; reused and computed are a batch's history tokens. "
                          "The speed-up is no_cache's p50 over the row's, and the two took turns",
                          settings.ThinsNoCache() ? " (no_cache every second one)." : "."));
}

}  // namespace

std::string FormatTable(const Report& report) {
  std::string text =
      report.workload ? WorkloadTable(report, *report.workload) : ScenarioTable(report);
  if (report.workload && !report.workload->demand) return text;
  const Conclusion conclusion = Conclude(report);
  text += '\n' + Wrap(conclusion.headline);
  for (const std::string& finding : conclusion.findings) text += Wrap("- " + finding, 2);
  return conclusion.next.empty() ? text : text + '\n' + Wrap("Next: " + conclusion.next);
}

}  // namespace reckv::bench
