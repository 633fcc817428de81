#include "benchmarks/sizing/sizing.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/status.h"
#include "base/units.h"
#include "benchmarks/common/block_sizes.h"
#include "benchmarks/sizing/advice.h"
#include "benchmarks/sizing/measure_costs.h"
#include "benchmarks/workload/schedule.h"
#include "cli/program.h"

namespace reckv::bench {
namespace {

using Points = std::vector<SimulatedPoint>;

std::string SizeName(Source tier) { return std::string(InfoOf(tier).name) + "_cache_gb"; }

size_t CountSizes(const Settings& settings, Source tier) {
  const auto sweep = settings.workload.sweeps.find(SizeName(tier));
  if (sweep != settings.workload.sweeps.end()) return sweep->second.size();
  return settings.chosen.given.count(SizeName(tier));
}

bool HasSizes(const Settings& settings) {
  return !settings.chosen.options.remote_url.empty() ||
         std::ranges::any_of(kCacheTiers,
                             [&](Source tier) { return CountSizes(settings, tier) > 0; });
}

// Multiplies the points by the values of one option.
Status Cross(const std::string& option, const std::vector<std::string>& words, bool names_series,
             Points& points) {
  Points crossed;
  for (const SimulatedPoint& point : points) {
    for (const std::string& word : words) {
      SimulatedPoint& next = crossed.emplace_back(point);
      RECKV_RETURN_IF_ERROR(option == kRemoteSize
                                ? cli::StoreNumber(next.remote_gb, 0.0, HUGE_VAL)(word)
                                : next.options.Set(option, word));
      if (names_series)
        absl::StrAppend(&next.series, next.series.empty() ? "" : ", ", option, " ", word);
    }
  }
  points = std::move(crossed);
  return {};
}

// Under a host tier of a thirty-second of the working set, and a gpu tier no larger.
Points GrowSsd(const Points& points, const Simulator& simulator) {
  Points grown;
  for (SimulatedPoint point : points) {
    Options& options = point.options;
    const double whole = simulator.AmpleGiB(Source::kSsd, options);
    options.gpu_cache_gb = std::max(Typable(whole / 128), simulator.LeastGpuGiB());
    options.cpu_cache_gb = std::max(Typable(whole / 32), options.gpu_cache_gb);
    point.remote_gb = 0;
    for (const double divisor : {16, 8, 4, 2, 1}) {
      options.ssd_cache_gb = Typable(whole / divisor);
      grown.push_back(point);
    }
  }
  return grown;
}

// The sweep runs along the lowest tier that has a list, or failing that the lowest there is.
Status ChoosePoints(const Settings& settings, const Simulator& simulator, Simulation& simulation) {
  Points& points = simulation.points = {{.options = FitTiers(settings, simulator.traffic())}};
  if (!points[0].options.remote_url.empty())
    points[0].remote_gb = simulator.AmpleGiB(Source::kRemote, points[0].options);
  std::optional<Source> along;
  for (const Source tier : kCacheTiers) {
    if (CountSizes(settings, tier) > 1) along = tier;
  }
  const auto& sweeps = settings.workload.sweeps;
  for (const auto& [option, words] : sweeps) {
    if (!along || option != SizeName(*along))
      RECKV_RETURN_IF_ERROR(Cross(option, words, words.size() > 1, points));
  }
  if (along)
    RECKV_RETURN_IF_ERROR(Cross(SizeName(*along), sweeps.at(SizeName(*along)), false, points));
  if (!settings.workload.simulate || !HasSizes(settings)) points = GrowSsd(points, simulator);
  simulation.swept = along.value_or(LowestTier(points.front()));
  return {};
}

// Advises on the traffic of `frozen` as if it had a release every so many hours.
Result<Advice> AdviseOnReleases(double hours, const Settings& settings, const Simulator& frozen,
                                SimulatedPoint point, bool chooses_sizes) {
  const Traffic& original = frozen.traffic();
  Workload workload = original.workload();
  PlaceReleases(hours, frozen.rate() / frozen.scale(), workload);
  if (workload.facts.releases == 0) return Advice{workload.facts};
  RECKV_ASSIGN_OR_RETURN(
      const Traffic traffic,
      Traffic::Hash(workload, original.config(), original.options(), original.warmup()));
  const Simulator simulator(traffic, settings.workload, frozen.costs());
  if (chooses_sizes) return Advise(settings, simulator, point);
  RECKV_RETURN_IF_ERROR(simulator.CountThreads({point}).status());
  simulator.Run(point);
  return AdviceFor(simulator, point);
}

Status AddAdvice(const Settings& settings, const Simulator& simulator, size_t threads,
                 Simulation& simulation) {
  const WorkloadSettings& wanted = settings.workload;
  Points& points = simulation.points;
  simulation.sizes_given = HasSizes(settings);
  const bool chooses = simulation.sizes_chosen =
      wanted.target_hit_rate > 0 || !simulation.sizes_given;
  std::vector<Status> statuses(wanted.states_releases ? 1 : kCadences.size());
  simulation.advice.resize(statuses.size());
  RunJobs(statuses.size(), threads, [&](size_t i) {
    Result<Advice> advice =
        i > 0 ? AdviseOnReleases(kCadences[i].hours, settings, simulator, points.back(), chooses)
        : chooses ? Advise(settings, simulator, points.back())
                  : AdviceFor(simulator, points.back());
    statuses[i] = advice.status();
    if (advice.ok()) simulation.advice[i] = *std::move(advice);
  });
  for (const Status& status : statuses) RECKV_RETURN_IF_ERROR(status);
  if (wanted.target_hit_rate > 0)
    points.emplace_back(simulation.advice.front().choice.point).series = kAdvisedSeries;
  return {};
}

}  // namespace

Options FitTiers(const Settings& settings, const Traffic& traffic) {
  Options options = traffic.options();
  const auto fit = [&](Tier tier, uint64_t least_blocks, double most_gb) {
    if (settings.chosen.given.contains(InfoOf(tier).size_option)) return;
    const auto gib = [&](uint64_t blocks) {
      return GiBFor(traffic.config(), options, tier, blocks);
    };
    const uint64_t ample = traffic.demand().AmpleBlocks(options.eviction) + least_blocks;
    options.*InfoOf(tier).size_gb = std::max(gib(least_blocks), std::min(gib(ample), most_gb));
  };
  constexpr int kHistoriesUnderLoad = 4;
  const WorkloadSettings& wanted = settings.workload;
  const int histories = (wanted.slo_ms > 0 ? kHistoriesUnderLoad : wanted.concurrency) +
                        (wanted.prefetch_lead_ms > 0 ? 1 : 0);
  fit(Tier::kGpu, traffic.demand().longest_pages * histories, Options().gpu_cache_gb);
  fit(Tier::kCpu, 1, std::floor(ToGiB(AvailableMemoryBytes())) / 4);
  return options;
}

bool IsFixed(const Settings& settings, Source tier) { return CountSizes(settings, tier) == 1; }

Source LowestTier(const SimulatedPoint& point) {
  Source lowest = Source::kGpu;
  for (const Source tier : kCacheTiers) {
    if (point.size_gb(tier) > 0) lowest = tier;
  }
  return lowest;
}

Result<Simulation> Simulate(const Settings& settings, const Traffic& traffic,
                            const Weights& weights) {
  Simulation simulation;
  Points& points = simulation.points;
  const Simulator without_costs(traffic, settings.workload, {});
  RECKV_RETURN_IF_ERROR(ChoosePoints(settings, without_costs, simulation));
  RECKV_RETURN_IF_ERROR(without_costs.CountThreads(points).status());
  cli::StartLog();
  if (without_costs.scale() > 1 && traffic.options().ssd_write_gb_per_day > 0) {
    LogWarning(
        "a sample's writes come in bursts, so under --scale-users a write budget costs more hits "
        "than it would; also compare the writes without it");
  }
  constexpr uint64_t kFewUsers = 100;
  if (const uint64_t each = traffic.workload().facts.users / without_costs.replicas();
      without_costs.scale() > 1 && each < kFewUsers) {
    LogWarning(
        "each cache has only %d of the workload's users to stand for --scale-users, so its hit "
        "rates are rough; give it %d or more",
        each, kFewUsers);
  }
  RECKV_ASSIGN_OR_RETURN(simulation.costs, FindCosts(settings, weights));
  const Simulator simulator(traffic, settings.workload, simulation.costs);

  RECKV_ASSIGN_OR_RETURN(const size_t threads, simulator.CountThreads(points));
  RunJobs(points.size(), threads, [&](size_t i) {
    constexpr uint64_t kSlowTokens = 100'000'000;
    if (traffic.demand().tokens > kSlowTokens)
      LogInfo("simulating point %d of %d", i + 1, points.size());
    simulator.Run(points[i]);
  });

  if (settings.workload.simulate && settings.workload.advises)
    RECKV_RETURN_IF_ERROR(AddAdvice(settings, simulator, threads, simulation));

  simulation.scale = simulator.scale();
  simulation.seconds = simulator.seconds();
  simulation.rate = simulator.rate();
  simulation.log_rate = simulator.log_rate();
  simulation.lengths = simulator.ProjectLengths(points.back().options);
  for (const Source tier : kCacheTiers) {
    simulation.hits[static_cast<size_t>(tier)] = simulator.ProjectHit(tier, points.back().options);
  }
  return simulation;
}

}  // namespace reckv::bench
