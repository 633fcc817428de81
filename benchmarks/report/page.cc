// The report as one HTML page that loads nothing and runs nothing.
#include <sys/utsname.h>

#include <algorithm>
#include <fstream>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "base/machine.h"
#include "base/units.h"
#include "benchmarks/report/charts.h"
#include "benchmarks/report/conclusion.h"
#include "benchmarks/report/sections.h"
#include "benchmarks/report/table.h"
#include "cli/flags.h"
#include "cli/json.h"

namespace reckv::bench {
namespace {

constexpr const char* kHead = R"(<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>RecKV report</title>
<style>
body { font: 16px/1.5 sans-serif; color: #24292f; background: #fff; max-width: 860px; margin: 2em auto; padding: 0 1em; }
h1 { font-size: 1.6em; line-height: 1.3; }
h2 { font-size: 1.2em; margin-top: 1.8em; border-bottom: 1px solid #d0d7de; }
li { margin: 0.3em 0; }
p, li { overflow-wrap: break-word; }
svg { display: block; margin: 1em 0; }
table { font-size: 14px; display: block; overflow-x: auto; border-collapse: collapse; margin: 1em 0; }
th, td { padding: 0.3em 0.7em; text-align: right; white-space: nowrap; border-bottom: 1px solid #d0d7de; }
th:first-child, td:first-child { text-align: left; }
pre { background: #f6f8fa; padding: 1em; font-size: 13px; overflow-x: auto; }
pre.wrap { white-space: pre-wrap; overflow-wrap: anywhere; }
</style>
</head>
<body>
)";

std::string Wrapped(std::string_view text) {
  return "<pre class=\"wrap\">" + Escape(text) + "</pre>\n";
}

std::string DescribeMachine() {
  std::string cpu;
  std::ifstream info("/proc/cpuinfo");
  while (std::getline(info, cpu) && !cpu.starts_with("model name")) {
  }
  utsname system{};
  uname(&system);
  return absl::StrFormat(
      "%s%s, %d usable cores, %.1f GiB of memory available\n%s %s on %s", cli::VersionLine(),
      info ? cpu.substr(std::min(cpu.find(':') + 2, cpu.size())) : "An unnamed CPU", UsableCores(),
      ToGiB(AvailableMemoryBytes()), system.sysname, system.release, system.machine);
}

// As a shell would take it back, less any password in a URL.
std::string DescribeCommand(const std::vector<std::string>& arguments) {
  std::string command = "flexkv_bench";
  for (std::string word : arguments) {
    const size_t scheme = word.find("://");
    if (const size_t at = word.rfind('@'); at != std::string::npos && scheme < at)
      word.replace(scheme + 3, at - scheme - 3, ":***");
    const bool plain = !word.empty() && std::ranges::all_of(word, [](unsigned char letter) {
      return std::isalnum(letter) != 0 ||
             std::string_view("-_=,./:+@%").find(letter) != std::string_view::npos;
    });
    command += plain ? " " + word : " '" + absl::StrReplaceAll(word, {{"'", R"('\'')"}}) + "'";
  }
  return command;
}

}  // namespace

std::string FormatHtml(const Report& report) {
  const Conclusion conclusion = Conclude(report);
  std::string html = kHead + ("<h1>" + Escape(conclusion.headline) + "</h1>\n");
  if (const Simulation* simulation = report.advising_simulation())
    html += AnswerSection(*simulation);
  html += "<ul>\n";
  for (const std::string& finding : conclusion.findings)
    html += "<li>" + Escape(finding) + "</li>\n";
  if (report.device != "none")
    html += "<li>Measured on device " + Escape(DeviceOf(report)) + ".</li>\n";
  html += "</ul>\n" + ChartSections(report);
  html +=
      Heading("How this was made") + Wrapped(DescribeCommand(report.settings.arguments)) + "<pre>" +
      Escape(FormatTable(report)) + "</pre>\n" +
      (report.server() != nullptr ? Paragraph("The requests were sent from this machine:") : "") +
      Wrapped(DescribeMachine());
  if (report.server() == nullptr) html += Wrapped(cli::OptionsText(report.options));
  return html + "</body>\n</html>\n";
}

}  // namespace reckv::bench
