#include "benchmarks/run_workload.h"

#include <algorithm>
#include <random>
#include <utility>

#include "base/log.h"
#include "base/status.h"
#include "benchmarks/common/block_sizes.h"
#include "benchmarks/common/model_folder.h"
#include "benchmarks/replay/replay.h"
#include "benchmarks/replay/slo.h"
#include "benchmarks/server/told_shape.h"
#include "benchmarks/sizing/sizing.h"
#include "benchmarks/workload/schedule.h"
#include "benchmarks/workload/synthetic.h"
#include "benchmarks/workload/trace.h"
#include "cli/program.h"
#include "hstu/weights/files/model_config.h"
#include "runtime/index/block_geometry.h"

namespace reckv::bench {
namespace {

Result<Workload> ReadVisits(const Settings& settings, const Vocabulary& vocabulary, uint64_t salt) {
  const WorkloadSettings& wanted = settings.workload;
  const uint64_t most = (wanted.max_requests - 1) / wanted.calls_per_visit + 1;
  if (wanted.data.empty()) {
    TraceOptions options = wanted.trace_options;
    options.fold_ids |= settings.has_default_model() || wanted.dry_run;
    return ReadTrace(wanted.trace, options, vocabulary, most);
  }
  const Result<DataSpec> spec = ReadDataSpec(wanted.data);
  if (!spec.ok()) return spec.status().At("--data");
  return MakeSynthetic(*spec, vocabulary, {settings.seed, settings.num_candidates, most, salt});
}

Result<Workload> ReadWorkload(const Settings& settings, const Vocabulary& vocabulary,
                              uint64_t salt = 0) {
  const WorkloadSettings& wanted = settings.workload;
  RECKV_ASSIGN_OR_RETURN(Workload workload, ReadVisits(settings, vocabulary, salt));
  RECKV_RETURN_IF_ERROR(RepeatCalls(wanted.calls_per_visit, wanted.max_requests, workload));
  if (wanted.release_hours == 0) return workload;
  if (!workload.has_times && wanted.rate == 0) {
    return InvalidArgument(
        "--release-hours is %g, but the workload has no times; add --rate with its requests a "
        "second, or give a log with a time column",
        wanted.release_hours);
  }
  PlaceReleases(wanted.release_hours, wanted.rate / wanted.ScaleOf(workload), workload);
  return workload;
}

// Histories that grow past the model's length are capped, as a service would cap them. The default
// model first grows to fit what the command line states outright.
Status FitLengths(const Settings& settings, const Workload& workload, Weights& weights,
                  Options& options) {
  const HistoryCap cap(options, weights.config);
  const bool may_cap = !settings.chosen.given.contains("max_history_len");
  bool slides = false;
  int64_t longest = 0;
  int64_t stated = 0;
  std::vector<bool> seen;
  for (const Visit& visit : workload.visits) {
    const int64_t tokens = weights.config.Tokens(visit.events - cap.DroppedEvents(visit.events));
    seen.resize(std::max<size_t>(seen.size(), visit.user + 1));
    if (!may_cap || !seen[visit.user]) stated = std::max(stated, tokens);
    seen[visit.user] = true;
    longest = std::max(longest, tokens);
    slides |= cap.DroppedEvents(visit.events) > 0 && options.max_history_len == 0 &&
              options.history_stride == 0;
    if (visit.candidates > kMaxCandidates) {
      return InvalidArgument("the workload has a request of %d candidates; give at most %d",
                             visit.candidates, kMaxCandidates);
    }
  }
  if (!weights.config.survives_appends()) {
    LogInfo("this model's positions or ages change with each new event, so little can be reused");
  } else if (slides) {
    LogInfo(
        "this model drops an old event for each new one, which makes a miss; try --history-stride");
  }
  int& limit = weights.config.max_seq_len;
  if (settings.has_default_model())
    limit = std::clamp<int64_t>(std::min(longest, 2 * stated), limit, kMaxSeqLen);
  if (longest <= limit) return {};
  const int64_t events = weights.config.max_events();
  if (stated > limit || events < 1) {
    return InvalidArgument(
        "the workload has a history of %d tokens, but the model's max_seq_len "
        "is %d; shorten it, or give a --max-history-len that fits",
        longest, limit);
  }
  LogInfo("histories outgrow the model's max_seq_len of %d, so max_history_len is %d", limit,
          events);
  options.max_history_len = static_cast<int>(events);
  return {};
}

Status CheckWarmUp(const WorkloadSettings& wanted, const Workload& workload) {
  if (wanted.warmup_requests < workload.visits.size()) return {};
  return InvalidArgument("--warmup-requests is %d, but the workload has %d requests; give fewer",
                         wanted.warmup_requests, workload.visits.size());
}

Status AddReplay(const Settings& settings, const Traffic& traffic, const Weights& weights,
                 Report& report) {
  WorkloadReport& results = report.workload.value();
  report.options = FitTiers(settings, traffic);
  RECKV_ASSIGN_OR_RETURN(const BenchModel model,
                         BenchModel::Open(weights, report.options, settings.seed));
  if (settings.workload.slo_ms > 0) {
    RECKV_ASSIGN_OR_RETURN(results.slo,
                           FindRatesWithinSlo(settings, traffic.workload(), model, report.options));
  } else {
    RECKV_ASSIGN_OR_RETURN(results.replay,
                           RunReplay(settings.workload, traffic.workload(), model, report.options));
  }
  report.NoteMachine(model, results.slo ? results.slo->stats : results.replay.value().stats);
  return {};
}

}  // namespace

Result<Report> RunWorkload(const Settings& settings, Weights weights) {
  const WorkloadSettings& wanted = settings.workload;
  RECKV_ASSIGN_OR_RETURN(const Workload workload, ReadWorkload(settings, Vocabulary(weights)));
  Options options = settings.chosen.options;
  if (!settings.chosen.given.contains("share_prefixes"))
    options.share_prefixes = workload.has_prefixes;
  const ModelConfig& config = weights.config;
  Report report = {
      .settings = settings, .model = DescribeModel(settings, config), .options = options};
  WorkloadReport& results = report.workload.emplace(
      WorkloadReport{wanted.data + wanted.trace, workload.facts, wanted.warmup_requests});
  if (wanted.dry_run) {
    cli::StartLog();
    return report;
  }

  RECKV_RETURN_IF_ERROR(CheckWarmUp(wanted, workload));
  KvLayout layout = LayoutFor(config, options);
  layout.model_version = "any";
  RECKV_RETURN_IF_ERROR(ShapeOf(options, layout).status());
  RECKV_RETURN_IF_ERROR(FitLengths(settings, workload, weights, options));
  RECKV_ASSIGN_OR_RETURN(const Traffic traffic,
                         Traffic::Hash(workload, config, options, wanted.warmup_requests));
  results.demand = traffic.demand();
  if (!wanted.simulate) RECKV_RETURN_IF_ERROR(AddReplay(settings, traffic, weights, report));
  if (!wanted.simulate && (!settings.WantsPage() || results.slo)) return report;
  Result<Simulation> simulation = Simulate(settings, traffic, weights);
  if (simulation.ok()) {
    if (wanted.simulate) report.options = simulation->points.back().options;
    results.simulation = *std::move(simulation);
  } else if (wanted.simulate) {
    return simulation.status();
  } else {
    LogWarning("the page goes without its simulation: %s", simulation.status().message());
  }
  return report;
}

Result<Report> RunOnServer(Settings settings, Weights weights) {
  const WorkloadSettings& wanted = settings.workload;
  RECKV_ASSIGN_OR_RETURN(const std::unique_ptr<RemoteModel> server,
                         RemoteModel::Connect(wanted.server));
  RECKV_RETURN_IF_ERROR(AdoptToldShape(server->facts(), settings, weights));
  const Vocabulary vocabulary(weights);
  const ModelConfig& config = weights.config;
  RECKV_ASSIGN_OR_RETURN(const Workload workload, ReadWorkload(settings, vocabulary));
  RECKV_RETURN_IF_ERROR(CheckWarmUp(wanted, workload));
  if (!wanted.trace.empty() && vocabulary.context_tables() > 0)
    LogWarning("a log has no context, so the blocks of this run will not serve live traffic");
  Options options = settings.chosen.options;
  RECKV_RETURN_IF_ERROR(FitLengths(settings, workload, weights, options));
  RECKV_ASSIGN_OR_RETURN(const Traffic traffic,
                         Traffic::Hash(workload, config, options, wanted.warmup_requests));

  // Live traffic leaves it to the server to apply its own cap.
  const auto& given = settings.chosen.given;
  const bool caps = given.contains("max_history_len") || given.contains("history_stride") ||
                    options.max_history_len != settings.chosen.options.max_history_len;
  ServerLoad load = {workload, config, caps ? HistoryCap(options, config) : HistoryCap(Options())};
  if (wanted.trace.empty()) {
    load.with_new_histories = [&] {
      std::random_device random;
      return ReadWorkload(settings, vocabulary, Mix(random(), random()));
    };
  }
  std::optional<BenchModel> reference;
  if (!settings.model_dir.empty() && wanted.check_requests != 0) {
    RECKV_ASSIGN_OR_RETURN(reference, BenchModel::Open(weights, options, settings.seed));
    load.reference = &*reference;
  }
  RECKV_ASSIGN_OR_RETURN(ServerResults results, DriveServer(settings, load, *server));
  return Report{.settings = settings,
                .model = results.run.model,
                .workload = WorkloadReport{.source = wanted.data + wanted.trace,
                                           .facts = workload.facts,
                                           .warmup_requests = wanted.warmup_requests,
                                           .demand = traffic.demand(),
                                           .replay = std::move(results.replay),
                                           .slo = std::move(results.slo),
                                           .server = results.run}};
}

Result<WorkloadReport> SimulateExample(const Settings& settings, const Weights& weights) {
  const int64_t tokens =
      std::clamp<int64_t>(weights.config.Tokens(settings.LongestRequestEvents()), 256, 4096);
  Settings example = {
      .seed = settings.seed, .model_dir = settings.model_dir, .chosen = {settings.chosen.options}};
  example.workload = {
      .data = absl::StrFormat(
          "population=500,zipf=0.8,samples=3000,prompt_tokens=%d,new_events=0,output_tokens=1",
          tokens),
      .simulate = true,
      .advises = false,
      .costs = {.origin = Costs::Origin::kStated},  // Only its hit rates are shown.
      .sweeps = {{"eviction", {"lru", "weighted"}}}};
  example.chosen.options.remote_url.clear();
  RECKV_ASSIGN_OR_RETURN(Report report, RunWorkload(example, weights));
  return std::move(report.workload).value();
}

}  // namespace reckv::bench
