// Pieces of the tables that people read.
#pragma once

#include <string>
#include <vector>

#include "benchmarks/report/report.h"
#include "benchmarks/report/words.h"

namespace reckv::bench {

using TableRow = std::vector<std::string>;

// The first column goes to the left, and the others to the right. While the table is wider than
// kTextColumns, it loses the next of the columns that have the `spare` titles.
std::string Align(std::vector<TableRow> lines, std::initializer_list<const char*> spare = {});

// A label, and its text in a column beside it.
std::string Labelled(const char* label, const std::string& text);

std::string DeviceOf(const Report& report);
// The device, the I/O mode and the model, a line each.
std::string MachineLines(const Report& report);

// "9 used, 1 late, 0 wasted and 0 dropped"
std::string OutcomesOf(const Prefetches& prefetches);

// "daily", or "every 3 hours".
std::string CadenceName(const Advice& advice);
// These two have a line of titles, and then one for each cadence or for each tier that was sized.
std::vector<TableRow> AnswerTable(const Simulation& simulation);
std::vector<TableRow> PlanTable(const Advice& advice);
inline constexpr const char* kPlansTitle = "The choices, one tier at a time";

// "gpu 50.0%, cpu 10.0%, ..."
std::string SourcesOf(const TokenCounts& tokens, const Demand& demand);
std::string LatencyLine(const Summary& latency, const char* remark);
// The rate, three percentiles, the hit rate, the requests and the verdict.
TableRow CellsOf(const LoadTrial& trial);
inline constexpr const char* kHowTrialsRun =
    "Arrivals are Poisson, and each request is timed from when it was due. A trial that must fail "
    "stops early.";

// These two are the first line and the last ones for a workload that went to a server.
std::string ServerLine(const ServerRun& server);
std::string ServerResultLines(const WorkloadSettings& settings, const WorkloadReport& workload);

// FormatTable for a report with a workload.
std::string WorkloadTable(const Report& report, const WorkloadReport& workload);

}  // namespace reckv::bench
