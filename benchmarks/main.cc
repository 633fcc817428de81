#include <algorithm>
#include <cstdio>

#include "base/status.h"
#include "benchmarks/common/model_folder.h"
#include "benchmarks/report/report.h"
#include "benchmarks/run_workload.h"
#include "benchmarks/scenarios/sweep.h"
#include "benchmarks/settings/settings.h"
#include "cli/files.h"
#include "cli/program.h"
#include "hstu/run/arithmetic.h"
#include "hstu/weights/files/model_config.h"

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
  const int64_t tokens = config.Tokens(settings.LongestRequestEvents());
  if (tokens <= config.max_seq_len) return {};
  return InvalidArgument(
      "--history-len %d and --append-history-len %d make a history of %d tokens, but the model's "
      "max_seq_len is %d; lower one of them",
      std::ranges::max(settings.history_lens), settings.append_history_len, tokens,
      config.max_seq_len);
}

Result<Report> RunScenarios(const Settings& settings, Weights weights) {
  if (settings.model_dir.empty()) {
    int& limit = weights.config.max_seq_len;
    limit = std::clamp<int64_t>(weights.config.Tokens(settings.LongestRequestEvents()), limit,
                                kMaxSeqLen);
  }
  RECKV_RETURN_IF_ERROR(CheckModelSuits(settings, weights.config));
  RECKV_ASSIGN_OR_RETURN(
      const BenchModel model,
      BenchModel::Open(std::move(weights), settings.chosen.options, settings.seed));
  RECKV_ASSIGN_OR_RETURN(SweepResult sweep, RunSweep(settings, model));
  Report report = {.settings = settings,
                   .model = DescribeModel(settings, model.shape.config),
                   .options = sweep.options,
                   .rows = std::move(sweep.rows)};
  report.NoteMachine(model, sweep.opened);
  if (!settings.WantsPage()) return report;
  // The measurements are worth their page without it.
  if (Result<WorkloadReport> example = SimulateExample(settings, model.shape); example.ok()) {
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
    const auto format = output.flag == "--json"  ? FormatJson
                        : output.flag == "--csv" ? FormatCsv
                                                 : FormatHtml;
    const Status written = cli::WriteOutput(output.path, format(report));
    if (status.ok()) status = written.At(output.flag);
  }
  return status;
}

// Tiers are sized before the model opens, and the size of exact inputs depends on its arithmetic.
Status SettleCpuMath(const Weights& weights, Settings& settings) {
  Options& options = settings.chosen.options;
  if (settings.model_dir.empty() || options.offload_codec != OffloadCodec::kInputs) return {};
  RECKV_ASSIGN_OR_RETURN(const Arithmetic chosen,
                         ChooseArithmetic(weights, options, /*on_cpu=*/true));
  options.cpu_math = chosen.cpu_math;
  return {};
}

Status Run(cli::Arguments arguments) {
  RECKV_ASSIGN_OR_RETURN(std::optional<Settings> settings, ParseSettings(arguments));
  if (!settings) return {};
  RECKV_ASSIGN_OR_RETURN(Weights weights, OpenWeights(settings->model_dir));
  RECKV_RETURN_IF_ERROR(SettleCpuMath(weights, *settings));
  if (settings->workload.server.wanted()) {
    RECKV_ASSIGN_OR_RETURN(const Report report, RunOnServer(*settings, std::move(weights)));
    RECKV_RETURN_IF_ERROR(Publish(report));
    return report.workload.value().server.value().Outcome();
  }
  const auto run = settings->workload.wanted() ? RunWorkload : RunScenarios;
  RECKV_ASSIGN_OR_RETURN(const Report report, run(*settings, std::move(weights)));
  return Publish(report);
}

}  // namespace
}  // namespace reckv::bench

int main(int argc, char** argv) {
  return reckv::cli::Main("flexkv_bench", argc, argv, reckv::bench::Run);
}
