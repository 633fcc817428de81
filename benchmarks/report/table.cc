#include "benchmarks/report/table.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "benchmarks/report/conclusion.h"

namespace reckv::bench {
namespace {

std::string AlignAll(const std::vector<TableRow>& lines) {
  std::vector<int> widths(lines.front().size());
  for (const TableRow& cells : lines) {
    for (size_t i = 0; i < cells.size(); ++i) widths[i] = std::max<int>(widths[i], cells[i].size());
  }
  std::string text;
  for (const TableRow& cells : lines) {
    absl::StrAppendFormat(&text, "%-*s", widths[0], cells[0]);
    for (size_t i = 1; i < cells.size(); ++i) {
      absl::StrAppendFormat(&text, "  %*s", widths[i], cells[i]);
    }
    text += '\n';
  }
  return text;
}

TableRow ScenarioCells(const Row& row) {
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
  std::vector<TableRow> lines = {{"scenario", "history", "batch", "mean ms", "min ms", "p50 ms",
                                  "p99 ms", "max ms", "speed-up", "reused", "computed"}};
  for (const Row& row : report.rows) lines.push_back(ScenarioCells(row));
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

std::string Align(std::vector<TableRow> lines, std::initializer_list<const char*> spare) {
  for (const char* title : spare) {
    const auto column = std::ranges::find(lines.front(), title) - lines.front().begin();
    if (AlignAll(lines).find('\n') <= kTextColumns || column == std::ssize(lines.front())) continue;
    for (TableRow& cells : lines) cells.erase(cells.begin() + column);
  }
  return AlignAll(lines);
}

std::string DeviceOf(const Report& report) {
  if (report.device != "cpu") return report.device;
  return absl::StrFormat("cpu, %d threads, %s (no GPU: the gpu tier is a pool in host memory)",
                         report.options.threads, report.cpu_math);
}

std::string MachineLines(const Report& report) {
  std::string io = "none (no SSD tier)";
  if (report.io_engine != "none") {
    io = absl::StrFormat("%s, %s, in %s", report.io_engine,
                         report.direct_io ? "direct" : "through the page cache",
                         report.options.ssd_cache_dir);
  }
  return Labelled("Device", DeviceOf(report)) + Labelled("I/O", io) +
         Labelled("Model", report.model);
}

std::string Labelled(const char* label, const std::string& text) {
  constexpr int kIndent = 9;
  return Wrap(absl::StrFormat("%-*s%s", kIndent, label, text), kIndent);
}

std::string FormatTable(const Report& report) {
  std::string text =
      report.workload ? WorkloadTable(report, *report.workload) : ScenarioTable(report);
  if (report.workload && !report.workload->demand) return text;
  const Conclusion conclusion = Conclude(report);
  text += '\n' + Wrap(conclusion.headline);
  if (const Simulation* simulation = report.advising_simulation())
    text += '\n' + Align(AnswerTable(*simulation), {"reusable"}) + '\n';
  for (const std::string& finding : conclusion.findings) text += Wrap("- " + finding, 2);
  return conclusion.next.empty() ? text : text + '\n' + Wrap("Next: " + conclusion.next);
}

}  // namespace reckv::bench
