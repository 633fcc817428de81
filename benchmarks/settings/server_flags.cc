#include "benchmarks/settings/server_flags.h"

#include <algorithm>
#include <utility>

#include "base/status.h"

namespace reckv::bench {
namespace {

// Every other flag is about a cache, a scenario or a simulation in this process.
constexpr auto kFlagsForAServer = std::to_array<std::string_view>(
    {// Where the requests go, and the report.
     "--url", "--ca-file", "--model-name", "--model-version", "--timeout-s", "--json", "--csv",
     "--html",
     // The workload.
     "--data", "--trace", "--columns", "--time-format", "--skip-bad-rows", "--session-gap-s",
     "--request-events", "--fold-ids", "--max-requests", "--warmup-requests", "--num-candidates",
     "--seed", "--max-history-len", "--history-stride", "--concurrency", "--rate", "--slo-ms",
     "--prefetch-lead-ms", "--calls-per-visit",
     // The local model, which checks the logits.
     "--model-dir", "--check-requests", "--device", "--threads", "--cpu-math"});

}  // namespace

void AddServerFlags(cli::Command& command, ServerSettings& settings) {
  const auto store_url = [&settings](const std::string& text) -> Status {
    RECKV_ASSIGN_OR_RETURN(settings.url, cli::ServerUrl::Parse(text));
    return {};
  };
  for (cli::Flag flag : std::vector<cli::Flag>{
           {"--url", "URL", "Send the workload to this server or proxy; --rate makes an open loop",
            store_url},
           {"--model-name", "NAME",
            "The model to call, and --model-version its version [the only one]",
            cli::StoreText(settings.model)},
           {"--timeout-s", "X", "A call fails after so long, and the run if all calls do [60]",
            cli::StoreNumber(settings.timeout_s, 1e-3, 1e6)},
           cli::CaFileFlag(settings.ca_file)}) {
    flag.group = "A running server, in place of a cache in this process";
    command.flags.push_back(std::move(flag));
  }
}

Status SettleServerFlags(const cli::Command& command, Settings& settings) {
  WorkloadSettings& workload = settings.workload;
  if (!workload.server.wanted()) {
    for (const char* flag : {"--ca-file", "--model-name", "--timeout-s"}) {
      if (command.given.contains(flag))
        return InvalidArgument("%s is for a running server; add --url", flag);
    }
    return {};
  }
  for (const std::string& flag : command.given) {
    if (std::ranges::count(kFlagsForAServer, flag) > 0) continue;
    return InvalidArgument(
        "%s is for a run in this process, but the server of --url has its own cache and weights; "
        "leave one of them out",
        flag.substr(flag.rfind(',') + 1));
  }
  if (!workload.wanted()) return InvalidArgument("--url needs a workload; add --data or --trace");
  if (workload.check_requests > 0 && settings.model_dir.empty()) {
    return InvalidArgument(
        "--check-requests is %d, but there is no local model to check against; add --model-dir",
        workload.check_requests);
  }
  const std::string version = std::exchange(settings.chosen.options.model_version, "");
  if (command.given.contains("--model-version")) workload.server.version = version;
  return {};
}

}  // namespace reckv::bench
