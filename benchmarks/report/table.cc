#include "benchmarks/report/table.h"

#include <algorithm>

#include "absl/strings/str_format.h"

namespace reckv::bench {

namespace {

std::string AlignAll(const std::vector<Cells>& lines) {
  std::vector<int> widths(lines.front().size());
  for (const Cells& cells : lines) {
    for (size_t i = 0; i < cells.size(); ++i) widths[i] = std::max<int>(widths[i], cells[i].size());
  }
  std::string text;
  for (const Cells& cells : lines) {
    absl::StrAppendFormat(&text, "%-*s", widths[0], cells[0]);
    for (size_t i = 1; i < cells.size(); ++i) {
      absl::StrAppendFormat(&text, "  %*s", widths[i], cells[i]);
    }
    text += '\n';
  }
  return text;
}

}  // namespace

std::string Align(std::vector<Cells> lines, std::initializer_list<const char*> spare) {
  for (const char* title : spare) {
    const auto column = std::ranges::find(lines.front(), title) - lines.front().begin();
    if (AlignAll(lines).find('\n') <= kTextColumns || column == std::ssize(lines.front())) continue;
    for (Cells& cells : lines) cells.erase(cells.begin() + column);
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

}  // namespace reckv::bench
