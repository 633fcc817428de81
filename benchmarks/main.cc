#include <algorithm>
#include <cstdio>

#include "base/status.h"
#include "benchmarks/common/model_folder.h"
#include "benchmarks/report/report.h"
#include "benchmarks/run_workload.h"
#include "benchmarks/scenarios/requests.h"
#include "benchmarks/scenarios/sweep.h"
#include "benchmarks/settings/settings.h"
#include "cli/files.h"
#include "cli/program.h"
#include "hstu/ranker.h"
#include "hstu/run/arithmetic.h"
#include "hstu/weights/files/model_config.h"
#include "hstu/weights/random_weights.h"

namespace reckv::bench {
namespace {

Status CheckModelSuits(const Settings& settings, const ModelConfig& config) {
  if (config.form.window > 0 && settings.pressure_users > 0) {
    return InvalidArgument(
        "--ssd-pressure-users cannot fill the tiers under this model's attention_window; leave it "
        "out");
  }
  const bool caches = std::ranges::any_of(settings.scenarios,
                                          [](const Scenario& one) { return one.tier.has_value(); });
  if (caches && !config.survives_appends() && settings.append_history_len > 0) {
    return InvalidArgument(
        "--append-history-len is %d, but with this model's positions or ages an append changes the "
        "cached tokens; give 0, or measure a workload with --data or --trace",
        settings.append_history_len);
  }
  const int64_t tokens = LongestRequestTokens(settings, config);
  if (tokens <= config.max_seq_len) return {};
  return InvalidArgument(
      "--history-len %d and --append-history-len %d make a history of %d tokens, but the model's "
      "max_seq_len is %d; lower one of them",
      std::ranges::max(settings.history_lens), settings.append_history_len, tokens,
      config.max_seq_len);
}

Result<Weights> DefaultWeights(const Settings& settings) {
  ModelConfig config = DefaultModelConfig();
  config.max_seq_len = static_cast<int>(
      std::clamp<int64_t>(LongestRequestTokens(settings, config), config.max_seq_len, kMaxSeqLen));
  return RandomWeights(config, settings.seed);
}

Result<Model> OpenModel(const Settings& settings) {
  RECKV_ASSIGN_OR_RETURN(Weights weights, settings.model_dir.empty()
                                              ? DefaultWeights(settings)
                                              : LoadModelFolder(settings.model_dir));
  RECKV_RETURN_IF_ERROR(CheckModelSuits(settings, weights.config));
  // A temporary SSD tier has no folder yet, and the model has no use for one.
  Options options = settings.chosen.options;
  options.ssd_cache_gb = 0;
  return Ranker::MakeModel(std::move(weights), options);
}

Result<Report> RunScenarios(const Settings& settings) {
  RECKV_ASSIGN_OR_RETURN(const Model model, OpenModel(settings));
  RECKV_ASSIGN_OR_RETURN(Report report, RunSweep(settings, model));
  const Ranker& ranker = Ranker::Of(model);
  report.model = DescribeModel(settings, ranker.config());
  if (!settings.WantsPage()) return report;
  // The measurements are worth their page without it.
  if (Result<WorkloadReport> example = SimulateExample(settings, ranker.weights()); example.ok()) {
    report.example = *std::move(example);
  }
  return report;
}

// One output that fails does not cost the others.
Status Publish(const Report& report) {
  Status status;
  if (report.settings.ReportsToStdout()) {
    std::fputs(FormatTable(report).c_str(), stderr);
  } else {
    status = cli::WriteOutput(cli::kStandardStream, FormatTable(report));
  }
  for (const Output& output : report.settings.outputs) {
    const Status written = cli::WriteOutput(output.path, output.format(report));
    if (status.ok()) status = written.At(output.flag);
  }
  return status;
}

// Tiers are sized before the model opens, and the size of exact inputs depends on its arithmetic.
Status SettleCpuMath(Settings& settings) {
  Options& options = settings.chosen.options;
  if (settings.model_dir.empty() || options.offload_codec != OffloadCodec::kInputs) return {};
  RECKV_ASSIGN_OR_RETURN(const Weights weights, LoadModelFolder(settings.model_dir));
  RECKV_ASSIGN_OR_RETURN(const Arithmetic chosen,
                         ChooseArithmetic(weights, options, /*on_cpu=*/true));
  options.cpu_math = chosen.cpu_math;
  return {};
}

Status Run(cli::Arguments arguments) {
  RECKV_ASSIGN_OR_RETURN(std::optional<Settings> settings, ParseSettings(arguments));
  if (!settings) return {};
  RECKV_RETURN_IF_ERROR(SettleCpuMath(*settings));
  RECKV_ASSIGN_OR_RETURN(const Report report, settings->workload.wanted()
                                                  ? RunWorkload(*settings)
                                                  : RunScenarios(*settings));
  return Publish(report);
}

}  // namespace
}  // namespace reckv::bench

int main(int argc, char** argv) {
  return reckv::cli::Main("flexkv_bench", argc, argv, reckv::bench::Run);
}
