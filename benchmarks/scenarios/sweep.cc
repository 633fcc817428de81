#include "benchmarks/scenarios/sweep.h"

#include <algorithm>
#include <chrono>
#include <deque>

#include "base/status.h"
#include "benchmarks/common/progress.h"
#include "benchmarks/scenarios/check.h"
#include "benchmarks/scenarios/scenario_cache.h"
#include "benchmarks/scenarios/sweep_sizes.h"
#include "cli/program.h"

namespace reckv::bench {
namespace {

// Caches up to this size are open together, so that their samples alternate and a noisy minute
// touches every row alike. Larger ones take turns, so that memory holds the tiers only once.
constexpr double kMaxSideBySideGiB = 0.5;

// The rows that one cache serves, and that cache's options.
struct RowGroup {
  Options options;
  std::vector<Row*> rows;
};

// A row, ready to be measured. no_cache has no cache.
struct Contender {
  Row* row;
  ScenarioCache* cache;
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
  Sweep(const Settings& settings, const BenchModel& model)
      : settings_(settings),
        model_(model),
        points_(SweepPoints(settings, model.shape.config)),
        sizes_(settings, model, points_),
        result_{.options = settings.chosen.options} {
    std::vector<Scenario> scenarios = settings.scenarios;
    if (!settings.Measures(std::nullopt)) scenarios.insert(scenarios.begin(), kScenarios.front());
    for (const SweepPoint& point : points_) {
      for (const Scenario& scenario : scenarios) {
        for (const std::string& restore : settings.restores) {
          result_.rows.push_back({scenario, point, restore});
          if (!scenario.tier) break;
        }
      }
    }
  }

  Result<SweepResult> Run() && {
    RECKV_RETURN_IF_ERROR(MeasureNewRows());
    if (settings_.Measures(std::nullopt) && !settings_.chosen.given.contains("restore") &&
        AddAutoBesideLosers()) {
      RECKV_RETURN_IF_ERROR(MeasureNewRows());
    }
    return std::move(result_);
  }

 private:
  // A tier that loses to no_cache is not what users would get, so show them that too.
  bool AddAutoBesideLosers() {
    std::vector<Row> rows;
    for (const Row& row : result_.rows) {
      rows.push_back(row);
      if (row.is_hit() && row.speed_up() < 1) {
        rows.push_back({row.scenario, row.point, "auto"});
      }
    }
    return std::exchange(result_.rows, rows).size() < rows.size();
  }

  Status MeasureNewRows() {
    RECKV_ASSIGN_OR_RETURN(const std::vector<RowGroup> groups, GroupRows());
    const Options& options = groups.empty() ? result_.options : groups.front().options;
    // A configured SSD tier may take most of its disk.
    const bool side_by_side = !settings_.SsdIsConfigured() &&
                              options.gpu_cache_gb + options.cpu_cache_gb <= kMaxSideBySideGiB;
    const size_t together = side_by_side ? groups.size() : std::min<size_t>(groups.size(), 1);
    RECKV_RETURN_IF_ERROR(sizes_.CheckMemory(options, together));
    size_t done = 0;
    do {
      const Status status = RunPhase(std::span(groups).subspan(done, together));
      if (!status.ok()) return started_ ? Unavailable("%s", status.message()) : status;
      done += together;
    } while (done < groups.size());
    return {};
  }

  // One with an SSD tier comes first: its checks cover the others, and the report names its mode.
  Result<std::vector<RowGroup>> GroupRows() {
    std::vector<RowGroup> groups;
    for (const std::string_view restore : {"load", "auto"}) {
      for (const bool with_ssd : {true, false}) {
        RowGroup group;
        for (Row& row : result_.rows) {
          const bool uses_ssd = settings_.SsdIsConfigured() || row.scenario.tier == Source::kSsd;
          if (row.scenario.tier && row.samples_ms.empty() && row.restore == restore &&
              uses_ssd == with_ssd) {
            group.rows.push_back(&row);
          }
        }
        if (group.rows.empty()) continue;
        group.options = sizes_.Fit();
        RECKV_RETURN_IF_ERROR(group.options.Set("restore", restore));
        if (!with_ssd) group.options.ssd_cache_gb = 0;
        if (!settings_.Measures(Source::kRemote)) group.options.remote_url.clear();
        groups.push_back(std::move(group));
      }
    }
    return groups;
  }

  Status RunPhase(std::span<const RowGroup> groups) {
    std::vector<Contender> contenders;
    std::deque<ScenarioCache> caches;
    for (const RowGroup& group : groups) {
      RECKV_ASSIGN_OR_RETURN(ScenarioCache cache,
                             ScenarioCache::Open(settings_, model_, group.options));
      caches.push_back(std::move(cache));
      for (Row* row : group.rows) contenders.push_back({row, &caches.back()});
    }
    if (!started_) RECKV_RETURN_IF_ERROR(Start(caches.empty() ? nullptr : &caches.front()));

    for (const SweepPoint& point : points_) {
      std::vector<Contender> here;
      std::copy_if(contenders.begin(), contenders.end(), std::back_inserter(here),
                   [&](const Contender& contender) { return contender.row->point == point; });
      if (here.empty() && !groups.empty()) continue;
      const std::string place =
          absl::StrFormat("history %d, batch %d", point.history_len, point.batch_size);
      for (ScenarioCache& cache : caches) {
        progress_.Starting("%s: caching the history", place);
        RECKV_RETURN_IF_ERROR(cache.Prime(MakeBatch(point, point.history_len, 0)).At(place));
      }
      RECKV_RETURN_IF_ERROR(Measure(point, place, here).At(place));
    }
    for (ScenarioCache& cache : caches) RECKV_RETURN_IF_ERROR(cache.Close());
    return {};
  }

  // The last of the checks on input.
  Status Start(ScenarioCache* first) {
    if (first != nullptr) {
      result_.options = first->options();
      result_.opened = first->kv_cache().Stats();
      RECKV_RETURN_IF_ERROR(sizes_.CheckTiers(result_.options, result_.opened.capacity_blocks));
    }
    cli::StartLog(result_.options);
    started_ = true;
    return {};
  }

  std::vector<Request> MakeBatch(const SweepPoint& point, int events, int candidates) const {
    std::vector<Request> batch;
    batch.reserve(point.batch_size);
    for (int index = 0; index < point.batch_size; ++index) {
      batch.push_back(MakeRequest(model_.shape, settings_.seed, index, events, candidates));
    }
    return batch;
  }

  // no_cache takes its turn in every phase, so that each speed-up compares samples of one time.
  Status Measure(const SweepPoint& point, const std::string& place,
                 std::vector<Contender> contenders) {
    Row uncached = {kScenarios.front(), point, settings_.restores.front()};
    contenders.insert(contenders.begin(), {&uncached, nullptr});
    std::vector<Request> batch = MakeBatch(point, point.history_len + settings_.append_history_len,
                                           settings_.num_candidates);
    Sample reference;  // The first pass of no_cache.
    const int iterations = settings_.warmup_iters + settings_.timed_iters;
    for (int iteration = 0; iteration < iterations; ++iteration) {
      const bool skips_no_cache = settings_.ThinsNoCache() && iteration % 2 == 1;
      for (const Contender& contender : std::span(contenders).subspan(skips_no_cache ? 1 : 0)) {
        const std::string name(contender.row->scenario.name);
        progress_.Starting("%s: %s, request %d of %d", place, name, iteration + 1, iterations);
        RECKV_ASSIGN_OR_RETURN(const Sample sample, TakeSample(contender, batch));
        if (reference.answers.empty()) reference = sample;
        const bool timed = iteration >= settings_.warmup_iters;
        RECKV_RETURN_IF_ERROR(Record(sample, reference, timed, *contender.row).At(name));
      }
    }
    for (const Contender& contender : contenders) contender.row->uncached_ms = uncached.median_ms();
    for (Row& row : result_.rows) {
      if (!row.scenario.tier && row.point == point && row.samples_ms.empty()) row = uncached;
    }
    return {};
  }

  Result<Sample> TakeSample(const Contender& contender, std::vector<Request>& batch) {
    const std::optional<Source> tier = contender.row->scenario.tier;
    if (!tier) return Time(batch, nullptr);
    for (Request& request : batch) request.user = ScenarioCache::kVisitor;
    if (contender.row->is_hit()) RECKV_RETURN_IF_ERROR(contender.cache->Sink(*tier, progress_));
    Result<Sample> sample = Time(batch, &contender.cache->kv_cache());
    RECKV_RETURN_IF_ERROR(contender.cache->Reset());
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
  Status Record(const Sample& sample, const Sample& reference, bool timed, Row& row) const {
    const Restore restore = row.restore == "auto" ? Restore::kAuto : Restore::kLoad;
    const Status sources = CheckSources(sample.answers, row.scenario.tier, row.point, restore);
    if (!sources.ok()) return Unavailable("%s", sources.message() + Faults(sample.after));
    const double tolerance = ToleranceOf(result_.options, model_.device());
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
  const BenchModel& model_;
  std::vector<SweepPoint> points_;
  SweepSizes sizes_;
  SweepResult result_;
  Progress progress_;
  bool started_ = false;
};

}  // namespace

Result<SweepResult> RunSweep(const Settings& settings, const BenchModel& model) {
  return Sweep(settings, model).Run();
}

}  // namespace reckv::bench
