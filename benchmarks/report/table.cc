#include "benchmarks/report/table.h"

#include <algorithm>

#include "absl/strings/str_format.h"

namespace reckv::bench {

std::string Align(const std::vector<Cells>& lines) {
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
