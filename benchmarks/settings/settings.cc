#include "benchmarks/settings/settings.h"

#include <limits>
#include <set>

#include "absl/strings/ascii.h"
#include "base/config/nearest_name.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/quote.h"
#include "base/status.h"
#include "benchmarks/settings/outputs.h"
#include "benchmarks/settings/server_flags.h"
#include "cli/flags.h"

namespace reckv::bench {
namespace {

// Far above what fits in memory, and low enough that no count of tokens overflows.
constexpr int kMaxEvents = 100'000'000;
constexpr int kMaxCount = 1'000'000;
constexpr double kMaxSleepSeconds = 3600;

cli::Setter StoreEvents(int& target) { return cli::StoreNumber(target, 0, kMaxEvents); }
cli::Setter StoreCount(int& target) { return cli::StoreNumber(target, 1, kMaxCount); }

cli::Setter StoreScenario(Scenario& target) {
  return [&target](const std::string& name) -> Status {
    RECKV_ASSIGN_OR_RETURN(const Scenario* scenario, FindByName("scenario", name, kScenarios));
    target = *scenario;
    return {};
  };
}

cli::Setter StoreRestore(std::string& target) {
  return [&target](const std::string& word) {
    target = absl::AsciiStrToLower(word);
    return Options().Set("restore", word);
  };
}

Status CheckAblation(const std::string& text) {
  if (text == "baseline") return {};
  return InvalidArgument("the value is %s; give baseline, the only one", Quote(text));
}

cli::Flag OutputFlag(const char* flag, std::string help, std::vector<Output>& outputs) {
  const auto add = [flag, &outputs](const std::string& path) {
    return cli::StoreText(outputs.emplace_back(Output{flag}).path)(path);
  };
  return {flag, "FILE", std::move(help), add};
}

// A history that is cut no longer extends the cached one, which is what a scenario is to time.
Status CheckCap(const Settings& settings) {
  const int cap = settings.chosen.options.max_history_len;
  if (cap == 0 || settings.LongestRequestEvents() <= cap) return {};
  return InvalidArgument(
      "max_history_len is %d, but --history-len and --append-history-len make %d events; lower "
      "those, or set it to 0",
      cap, settings.LongestRequestEvents());
}

Status CheckSsd(const Settings& settings) {
  const cli::ChosenOptions& chosen = settings.chosen;
  if (!settings.Measures(Tier::kSsd)) return chosen.options.Validate();
  if (chosen.given.contains("ssd_cache_gb") && chosen.options.ssd_cache_gb == 0) {
    return InvalidArgument(
        "ssd_hit needs an SSD tier, but ssd_cache_gb is set to 0; leave it unset for a temporary "
        "tier, or leave ssd_hit out of --scenarios");
  }
  return settings.SsdIsConfigured() ? chosen.options.Validate() : Status();
}

// Applies the defaults that are the benchmark's own.
void Complete(Settings& settings) {
  Options& options = settings.chosen.options;
  if (options.threads == 0) options.threads = UsableCores();
  if (!settings.Measures(Tier::kSsd) || settings.workload.wanted()) settings.pressure_users = 0;
  if (!settings.chosen.given.contains("restore")) options.restore = Restore::kLoad;
  // Any other policy is built to keep a reused history through just such a crowd.
  if (settings.pressure_users > 0 && !settings.chosen.given.contains("eviction")) {
    options.eviction = Eviction::kLru;
  }
  if (settings.restores.empty()) settings.restores = {WordOf(options, "restore")};
}

// A service's store would evict its own blocks to make room for the benchmark's.
void SpareInheritedStore(Settings& settings) {
  const WorkloadSettings& workload = settings.workload;
  std::string& url = settings.chosen.options.remote_url;
  const bool writes = workload.wanted()
                          ? !workload.simulate && !workload.dry_run && !workload.server.wanted()
                          : settings.Measures(Source::kRemote);
  if (!writes || url.empty() || !settings.chosen.inherited.contains("remote_url")) return;
  url.clear();
  LogInfo(
      "the run has no remote tier, because only the environment's config file names one; to use "
      "a store, name it with --remote-url or --config");
}

Status CheckScenarios(const Settings& settings) {
  RECKV_RETURN_IF_ERROR(CheckCap(settings));
  RECKV_RETURN_IF_ERROR(CheckSsd(settings));
  if (settings.Measures(Source::kRemote) && settings.chosen.options.remote_url.empty()) {
    return InvalidArgument("remote_hit needs a Redis or Valkey server; name one with --remote-url");
  }
  return {};
}

Status CheckWorkload(const Settings& settings, const std::set<std::string>& given) {
  if (settings.restores.size() > 1) {
    return InvalidArgument("--restore has %d values, but a workload runs once; give one",
                           settings.restores.size());
  }
  for (const char* flag :
       {"--scenarios", "--history-len", "--append-history-len", "--only-onboard", "--batch-size",
        "--timed-iters", "--warmup-iters", "--ssd-pressure-users"}) {
    if (given.contains(flag))
      LogWarning("%s is for the scenarios, and has no effect on a workload", flag);
  }
  // An SSD tier is temporary or simulated, so it needs no folder.
  Options options = settings.chosen.options;
  options.ssd_cache_gb = 0;
  return options.Validate();
}

}  // namespace

std::string WordOf(const Options& options, std::string_view name) {
  const std::vector<OptionInfo> all = DescribeOptions(options);
  return std::get<std::string>(std::ranges::find(all, name, &OptionInfo::name)->value);
}

std::string DescribeModel(const Settings& settings, const ModelConfig& config) {
  return absl::StrFormat("%s: %d layers, hidden size %d, %d heads of %d",
                         settings.model_dir.empty() ? "default" : settings.model_dir,
                         config.num_layers, config.hidden_size, config.num_heads, config.head_dim);
}

Result<std::optional<Settings>> ParseSettings(cli::Arguments arguments) {
  Settings settings = {.arguments = {arguments.begin(), arguments.end()}};
  bool only_onboard = false;
  bool disable_graphs = false;
  const char* const pressure = "SSD pressure";
  cli::Command command{
      "flexkv_bench",
      "Times an HSTU request with no cache, and with its history in each tier. It fails if "
      "another\n"
      "tier serves a sample, or if the logits differ from no_cache. Tiers left unset fit the "
      "run.\nWith --data or --trace it replays or simulates traffic instead, or sends it to "
      "--url.\n",
      {{"--scenarios", "LIST",
        "Any of no_cache, gpu_hit, cpu_hit, ssd_hit, remote_hit [the first four]",
        cli::StoreList(settings.scenarios, StoreScenario)},
       {"--history-len", "LIST", "Events already cached; a list sweeps [1024]",
        cli::StoreList(settings.history_lens, StoreEvents)},
       {"--append-history-len", "N", "New events in the timed request [1024]",
        StoreEvents(settings.append_history_len)},
       {"--only-onboard", "", "Append nothing", cli::StoreSwitch(only_onboard)},
       {"--num-candidates", "N",
        "Candidates for each user [256; for a log, the events of a request]",
        StoreCount(settings.num_candidates)},
       {"--batch-size", "LIST", "Users in a request; a list sweeps [1]",
        cli::StoreList(settings.batch_sizes, StoreCount)},
       {"--timed-iters", "N", "Samples in each row [10]", StoreCount(settings.timed_iters)},
       {"--warmup-iters", "N", "Untimed requests before them [1]",
        cli::StoreNumber(settings.warmup_iters, 0, kMaxCount)},
       {"--seed", "N", "Of the requests and the default model's weights [fixed]",
        cli::StoreNumber<uint64_t>(settings.seed, 0, std::numeric_limits<uint64_t>::max())},
       {"--model-dir", "DIR", "A model folder [NVIDIA's benchmark shape, with random weights]",
        cli::StoreText(settings.model_dir)},
       {"--restore", "LIST",
        "load or auto; a list gives a row each [load, and auto where that loses]",
        cli::StoreList(settings.restores, StoreRestore)},
       {"--disable-cudagraph", "", "The same as --cuda-graphs false",
        cli::StoreSwitch(disable_graphs)},
       {"--ablation", "baseline", "No effect; NVIDIA's script takes it", CheckAblation},
       OutputFlag("--json", "Write the results as JSON; with - to stdout, and the table to stderr",
                  settings.outputs),
       OutputFlag("--csv", "The same, as CSV", settings.outputs),
       OutputFlag("--html", "The same, as a page with charts", settings.outputs),
       {"--ssd-pressure-users", "N",
        "In ssd_hit, this many other users push the history out of memory [0: evict it]",
        cli::StoreNumber(settings.pressure_users, 0, kMaxCount), pressure},
       {"--ssd-pressure-batch-size", "N", "New users between pauses; 0 never pauses [8]",
        cli::StoreNumber(settings.pressure_batch_size, 0, kMaxCount), pressure},
       {"--ssd-pressure-batch-sleep-s", "X", "Seconds in such a pause [0]",
        cli::StoreNumber(settings.pressure_sleep_s, 0.0, kMaxSleepSeconds), pressure}}};
  cli::OptionFlags option_flags;
  AddWorkloadFlags(command, settings.workload, option_flags);
  AddServerFlags(command, settings.workload.server);
  option_flags.AddTo(command);
  RECKV_ASSIGN_OR_RETURN(const bool go_on, cli::ParseFlags(command, arguments));
  if (!go_on) return {std::nullopt};

  settings.workload.states_releases = command.given.contains("--release-hours");
  if (only_onboard) settings.append_history_len = 0;
  if (command.given.contains("--num-candidates"))
    settings.workload.trace_options.candidates = settings.num_candidates;
  if (disable_graphs) RECKV_RETURN_IF_ERROR(option_flags.Set("cuda_graphs", "false"));
  if (!settings.restores.empty()) {
    RECKV_RETURN_IF_ERROR(option_flags.Set("restore", settings.restores.front()));
  }
  RECKV_ASSIGN_OR_RETURN(settings.chosen, option_flags.Resolve());
  Complete(settings);
  SpareInheritedStore(settings);
  RECKV_RETURN_IF_ERROR(SettleServerFlags(command, settings));
  RECKV_RETURN_IF_ERROR(CheckWorkloadFlags(settings.workload, command.given));
  RECKV_RETURN_IF_ERROR(settings.workload.wanted() ? CheckWorkload(settings, command.given)
                                                   : CheckScenarios(settings));
  RECKV_RETURN_IF_ERROR(CheckOutputs(settings));
  return {std::move(settings)};
}

}  // namespace reckv::bench
