// --url: a workload through a running server, whose cache holds whatever it held.
#pragma once

#include <functional>
#include <optional>

#include "benchmarks/replay/replay.h"
#include "benchmarks/replay/slo.h"
#include "benchmarks/server/remote_model.h"

namespace reckv::bench {

// What a run against a server has besides its Replay or its SloSearch.
struct ServerRun {
  // Says why the program must fail after its report, if it must.
  Status Outcome() const;

  std::string url;
  std::string model;
  CallCounts calls;
  // The mean, if the server gives timings. Only then are the Replay's two waits known.
  std::optional<double> compute_ms;
  double most_late_ms = 0;  // The longest that a timed request was sent after it was due.
  bool gave_up = false;     // It stopped early, because every call had failed for --timeout-s.
  Status check;             // The first checked request whose logits were wrong.
};

// In `replay` the latency covers only the requests that were answered, which may be none. In `slo`
// there is no uncached curve, and there are no trials if nothing was answered at capacity.
struct ServerResults {
  ServerRun run;
  std::optional<Replay> replay;
  std::optional<SloSearch> slo;
};

struct ServerLoad {
  const Workload& workload;
  const ModelConfig& config;
  HistoryCap cap;  // That the sender applies.
  // For a synthetic workload: makes the same requests with histories that no server has seen.
  std::function<Result<Workload>()> with_new_histories;
  const BenchModel* reference = nullptr;  // If set, some answers are compared with its own.
};

Result<ServerResults> DriveServer(const Settings& settings, const ServerLoad& load,
                                  RemoteModel& server);

}  // namespace reckv::bench
