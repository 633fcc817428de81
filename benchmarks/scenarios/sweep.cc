#include "benchmarks/scenarios/sweep.h"

#include <algorithm>
#include <chrono>
#include <memory>

#include "base/status.h"
#include "benchmarks/common/progress.h"
#include "benchmarks/scenarios/check.h"
#include "benchmarks/scenarios/scenario_cache.h"
#include "benchmarks/scenarios/sweep_sizes.h"
#include "cli/program.h"
#include "cli/wording.h"

namespace reckv::bench {
namespace {

// Caches up to this size are open together, so that their samples alternate and a noisy minute
// touches every row alike. Larger ones take turns, so that memory holds the tiers only once.
constexpr double kMaxSideBySideGiB = 0.5;

// A cache, and the rows that it serves.
struct Setup {
  Options options;
  std::vector<Row*> rows;
};

// A row, ready to be measured. no_cache has no stage.
struct Lane {
  Row* row;
  Stage* stage;
};

struct Sample {
  std::vector<Answer> answers;
  double ms = 0;
  CacheStats before;
  CacheStats after;
};

// The counters that can explain why a sample came from the wrong place.
std::string Faults(const CacheStats& stats) {
  std::string faults;
  for (const auto& [name, value] : stats.Counters()) {
    for (const char* fault : {"load_timeouts", "corrupt_blocks", "io_errors", "device_errors",
                              "ssd_blocks_refused", "uncached_requests", "remote_errors"}) {
      if (name == fault && value > 0) absl::StrAppendFormat(&faults, "; %s is %d", fault, value);
    }
  }
  return faults;
}

class Sweep {
 public:
  Sweep(const Settings& settings, const Model& model)
      : settings_(settings),
        model_(model),
        points_(SweepPoints(settings, Ranker::Of(model).config())),
        sizing_(settings, model, points_),
        report_{.settings = settings,
                .device = model.device(),
                .cpu_math = std::string(model.cpu_math()),
                .options = settings.chosen.options} {
    std::vector<Scenario> scenarios = settings.scenarios;
    if (!settings.Measures(std::nullopt)) scenarios.insert(scenarios.begin(), kScenarios.front());
    for (const Point& point : points_) {
      for (const Scenario& scenario : scenarios) {
        for (const std::string& restore : settings.restores) {
          report_.rows.push_back({scenario, point, restore});
          if (!scenario.tier) break;
        }
      }
    }
  }

  Result<Report> Run() && {
    RECKV_RETURN_IF_ERROR(MeasureNewRows());
    if (settings_.Measures(std::nullopt) && !settings_.chosen.given.contains("restore") &&
        AddAutoBesideLosers()) {
      RECKV_RETURN_IF_ERROR(MeasureNewRows());
    }
    return std::move(report_);
  }

 private:
  // A tier that loses to no_cache is not what users would get, so show them that too.
  bool AddAutoBesideLosers() {
    std::vector<Row> rows;
    for (const Row& row : report_.rows) {
      rows.push_back(row);
      if (row.scenario.tier && row.point.cached_tokens > 0 && row.speed_up() < 1) {
        rows.push_back({row.scenario, row.point, "auto"});
      }
    }
    return std::exchange(report_.rows, rows).size() < rows.size();
  }

  Status MeasureNewRows() {
    RECKV_ASSIGN_OR_RETURN(const std::vector<Setup> setups, PlanSetups());
    const Options& options = setups.empty() ? report_.options : setups.front().options;
    // A configured SSD tier may take most of its disk.
    const bool side_by_side = !settings_.SsdIsConfigured() &&
                              options.gpu_cache_gb + options.cpu_cache_gb <= kMaxSideBySideGiB;
    const size_t together = side_by_side ? setups.size() : std::min<size_t>(setups.size(), 1);
    RECKV_RETURN_IF_ERROR(sizing_.CheckMemory(options, together));
    size_t done = 0;
    do {
      const Status status = RunPhase(std::span(setups).subspan(done, together));
      if (!status.ok()) return started_ ? cli::Failure(status.message()) : status;
      done += together;
    } while (done < setups.size());
    return {};
  }

  // One with an SSD tier comes first: its checks cover the others, and the report names its mode.
  Result<std::vector<Setup>> PlanSetups() {
    std::vector<Setup> setups;
    for (const std::string_view restore : {"load", "auto"}) {
      for (const bool with_ssd : {true, false}) {
        Setup setup;
        for (Row& row : report_.rows) {
          const bool uses_ssd = settings_.SsdIsConfigured() || row.scenario.tier == Source::kSsd;
          if (row.scenario.tier && row.samples_ms.empty() && row.restore == restore &&
              uses_ssd == with_ssd) {
            setup.rows.push_back(&row);
          }
        }
        if (setup.rows.empty()) continue;
        setup.options = sizing_.Fit();
        RECKV_RETURN_IF_ERROR(setup.options.Set("restore", restore));
        if (!with_ssd) setup.options.ssd_cache_gb = 0;
        if (!settings_.Measures(Source::kRemote)) setup.options.remote_url.clear();
        setups.push_back(std::move(setup));
      }
    }
    return setups;
  }

  Status RunPhase(std::span<const Setup> setups) {
    std::vector<Lane> lanes;
    std::vector<std::unique_ptr<Stage>> stages;
    for (const Setup& setup : setups) {
      RECKV_ASSIGN_OR_RETURN(stages.emplace_back(), Stage::Open(settings_, model_, setup.options));
      for (Row* row : setup.rows) lanes.push_back({row, stages.back().get()});
    }
    if (!started_) RECKV_RETURN_IF_ERROR(Start(stages.empty() ? nullptr : stages.front().get()));

    for (const Point& point : points_) {
      std::vector<Lane> here;
      std::copy_if(lanes.begin(), lanes.end(), std::back_inserter(here),
                   [&](const Lane& lane) { return lane.row->point == point; });
      if (here.empty() && !setups.empty()) continue;
      const std::string place =
          absl::StrFormat("history %d, batch %d", point.history_len, point.batch_size);
      for (const auto& stage : stages) {
        progress_.Starting("%s: caching the history", place);
        RECKV_RETURN_IF_ERROR(stage->Prime(MakeBatch(point, point.history_len, 0)).At(place));
      }
      RECKV_RETURN_IF_ERROR(Measure(point, place, here).At(place));
    }
    for (const auto& stage : stages) RECKV_RETURN_IF_ERROR(stage->Close());
    return {};
  }

  // The last of the checks on input.
  Status Start(Stage* first) {
    if (first != nullptr) {
      const CacheStats stats = first->cache().Stats();
      RECKV_RETURN_IF_ERROR(sizing_.CheckTiers(first->options(), stats.capacity_blocks));
      report_.options = first->options();
      report_.io_engine = stats.io_engine;
      report_.direct_io = stats.direct_io;
    }
    cli::StartLog(report_.options);
    started_ = true;
    return {};
  }

  std::vector<Request> MakeBatch(const Point& point, int events, int candidates) const {
    std::vector<Request> batch;
    batch.reserve(point.batch_size);
    for (int index = 0; index < point.batch_size; ++index) {
      batch.push_back(MakeRequest(Ranker::Of(model_), settings_.seed, index, events, candidates));
    }
    return batch;
  }

  // no_cache takes its turn in every phase, so that each speed-up compares samples of one time.
  Status Measure(const Point& point, const std::string& place, std::vector<Lane> lanes) {
    Row uncached = {kScenarios.front(), point, settings_.restores.front()};
    lanes.insert(lanes.begin(), {&uncached, nullptr});
    std::vector<Request> batch = MakeBatch(point, point.history_len + settings_.append_history_len,
                                           settings_.num_candidates);
    Sample reference;  // The first pass of no_cache.
    const int iterations = settings_.warmup_iters + settings_.timed_iters;
    for (int iteration = 0; iteration < iterations; ++iteration) {
      const bool skips_no_cache = settings_.ThinsNoCache() && iteration % 2 == 1;
      for (const Lane& lane : std::span(lanes).subspan(skips_no_cache ? 1 : 0)) {
        const std::string name(lane.row->scenario.name);
        progress_.Starting("%s: %s, request %d of %d", place, name, iteration + 1, iterations);
        RECKV_ASSIGN_OR_RETURN(const Sample sample, TakeSample(lane, batch));
        if (reference.answers.empty()) reference = sample;
        const bool timed = iteration >= settings_.warmup_iters;
        RECKV_RETURN_IF_ERROR(Record(sample, reference, timed, lane).At(name));
      }
    }
    for (const Lane& lane : lanes) lane.row->uncached_ms = Summarize(uncached.samples_ms).p50_ms;
    for (Row& row : report_.rows) {
      if (!row.scenario.tier && row.point == point && row.samples_ms.empty()) row = uncached;
    }
    return {};
  }

  Result<Sample> TakeSample(const Lane& lane, std::vector<Request>& batch) {
    const std::optional<Source> tier = lane.row->scenario.tier;
    if (!tier) return Time(batch, nullptr);
    for (Request& request : batch) request.user = Stage::kVisitor;
    if (lane.row->point.cached_tokens > 0) {
      RECKV_RETURN_IF_ERROR(lane.stage->Sink(*tier, progress_));
    }
    Result<Sample> sample = Time(batch, &lane.stage->cache());
    RECKV_RETURN_IF_ERROR(lane.stage->Reset());
    return sample;
  }

  Result<Sample> Time(std::span<const Request> batch, KvCache* cache) const {
    Sample sample;
    if (cache != nullptr) sample.before = cache->Stats();
    const auto start = std::chrono::steady_clock::now();
    RECKV_ASSIGN_OR_RETURN(sample.answers, cache != nullptr
                                               ? model_.forward_with_kvcache(batch, *cache)
                                               : model_.forward_nokvcache(batch));
    const auto end = std::chrono::steady_clock::now();
    sample.ms = std::chrono::duration<double, std::milli>(end - start).count();
    if (cache != nullptr) sample.after = cache->Stats();
    return sample;
  }

  // Checks a warm-up as strictly as a timed sample.
  Status Record(const Sample& sample, const Sample& reference, bool timed, const Lane& lane) const {
    Row& row = *lane.row;
    const Restore restore = lane.stage != nullptr ? lane.stage->options().restore : Restore::kLoad;
    const Status sources = CheckSources(sample.answers, row.scenario.tier, row.point, restore);
    if (!sources.ok()) return cli::Failure(sources.message() + Faults(sample.after));
    const double tolerance = ToleranceOf(report_.options, model_.device());
    RECKV_ASSIGN_OR_RETURN(const double error,
                           CheckLogits(sample.answers, reference.answers, tolerance));
    if (!timed) return {};
    row.samples_ms.push_back(sample.ms);
    for (const Answer& answer : sample.answers) row.tokens += answer.tokens;
    row.bytes_loaded += sample.after.bytes_loaded - sample.before.bytes_loaded;
    row.stall_us += sample.after.stall_us - sample.before.stall_us;
    row.max_abs_error = std::max(row.max_abs_error, error);
    return {};
  }

  const Settings& settings_;
  const Model& model_;
  std::vector<Point> points_;
  Sizing sizing_;
  Report report_;
  Progress progress_;
  bool started_ = false;
};

}  // namespace

Result<Report> RunSweep(const Settings& settings, const Model& model) {
  return Sweep(settings, model).Run();
}

}  // namespace reckv::bench
