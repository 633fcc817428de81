// What the command line asks of a run.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "benchmarks/common/tiers.h"
#include "benchmarks/settings/workload_flags.h"
#include "cli/files.h"
#include "cli/option_flags.h"
#include "cli/program.h"
#include "hstu/weights/model_config.h"

namespace reckv::bench {

struct Scenario {
  std::string_view name;
  std::optional<Source> tier;  // Where the history waits. None: no cache is opened.

  bool operator==(const Scenario&) const = default;
};

inline constexpr auto kScenarios = std::to_array<Scenario>({{"no_cache", std::nullopt},
                                                            {"gpu_hit", Source::kGpu},
                                                            {"cpu_hit", Source::kCpu},
                                                            {"ssd_hit", Source::kSsd},
                                                            {"remote_hit", Source::kRemote}});

struct Output {
  std::string flag;  // --json, --csv or --html.
  std::string path;  // "-" is stdout.
};

struct Settings {
  // Not remote_hit, which needs a server.
  std::vector<Scenario> scenarios{kScenarios.begin(), kScenarios.end() - 1};
  // Words of Options::restore. A cached scenario runs with each.
  std::vector<std::string> restores;
  std::vector<int> history_lens = {1024};
  std::vector<int> batch_sizes = {1};
  int append_history_len = 1024;
  int num_candidates = 256;
  int timed_iters = 10;
  int warmup_iters = 1;
  uint64_t seed = 20240229;
  std::string model_dir;  // Empty for the default model.

  int pressure_users = 0;  // 0 unless ssd_hit runs.
  int pressure_batch_size = 8;
  double pressure_sleep_s = 0;

  WorkloadSettings workload;  // If wanted, it runs in place of the scenarios.

  std::vector<Output> outputs;
  cli::ChosenOptions chosen;
  std::vector<std::string> arguments;  // As typed.

  bool has_default_model() const { return model_dir.empty() && !workload.server.wanted(); }
  bool WantsPage() const { return std::ranges::count(outputs, "--html", &Output::flag) > 0; }
  bool ReportsToStdout() const {
    return std::ranges::count(outputs, cli::kStandardStream, &Output::path) > 0;
  }
  bool Measures(Tier tier) const { return Measures(SourceOf(tier)); }
  bool Measures(std::optional<Source> tier) const {
    return std::any_of(scenarios.begin(), scenarios.end(),
                       [&](const Scenario& scenario) { return scenario.tier == tier; });
  }
  // Whether no_cache takes only every second turn. It is the slowest scenario, and if nobody asked
  // for it, five samples give enough of a median.
  bool ThinsNoCache() const { return !Measures(std::nullopt) && timed_iters >= 10; }
  int LongestRequestEvents() const {
    return *std::max_element(history_lens.begin(), history_lens.end()) + append_history_len;
  }
  // Whether every cached scenario has an SSD tier. Otherwise only ssd_hit has one.
  bool SsdIsConfigured() const {
    return chosen.options.ssd_cache_gb > 0 && !chosen.options.ssd_cache_dir.empty();
  }
};

// The word of an option that is a choice, such as eviction.
std::string WordOf(const Options& options, std::string_view name);

// A line about the model that the settings name.
std::string DescribeModel(const Settings& settings, const ModelConfig& config);

// Refuses all that can be refused without the model. Gives nothing after --help or --version.
Result<std::optional<Settings>> ParseSettings(cli::Arguments arguments);

}  // namespace reckv::bench
