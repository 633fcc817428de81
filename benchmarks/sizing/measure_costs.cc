#include "benchmarks/sizing/measure_costs.h"

#include <algorithm>

#include "base/log.h"
#include "base/status.h"
#include "base/units.h"
#include "benchmarks/scenarios/sweep.h"
#include "device/codec.h"
#include "hstu/run/compute_meter.h"

namespace reckv::bench {
namespace {

// Times the four scenarios on one short history, and gives the costs that would project them.
Result<Costs> MeasureCosts(const Settings& settings, const Weights& weights) {
  constexpr int kEvents = 512;
  const int events = std::min<int64_t>(kEvents, weights.config.max_events());
  Settings brief = {.restores = {"load"},
                    .history_lens = {events},
                    .append_history_len = 0,
                    .num_candidates = 1,
                    .timed_iters = 3,
                    .chosen = {settings.chosen.options, {"restore"}}};
  Options& options = brief.chosen.options;
  options.ssd_cache_gb = options.ssd_write_gb_per_day = options.ssd_read_mb_per_s = 0;
  options.page_size = std::min(options.page_size, std::max(events / 4, 1));
  // Restoring would pass for a slow link.
  if (StoresInputs(options.offload_codec)) options.offload_codec = OffloadCodec::kNone;
  options.prefix_cache_min_tokens = options.max_history_len = options.history_stride = 0;
  RECKV_ASSIGN_OR_RETURN(const BenchModel model, BenchModel::Open(weights, options, settings.seed));
  RECKV_ASSIGN_OR_RETURN(const SweepResult sweep, RunSweep(brief, model));

  const auto row_of = [&](std::optional<Source> tier) -> const Row& {
    return *std::ranges::find(sweep.rows, tier, [](const Row& row) { return row.scenario.tier; });
  };
  const auto seconds_of = [&](std::optional<Source> tier) {
    return row_of(tier).median_ms() / 1000;
  };
  const TokenRange cached = {0, static_cast<int32_t>(row_of(Source::kGpu).point.cached_tokens)};
  if (cached.end == 0)
    return InvalidArgument("%d events fill no page; lower page_size, or state the costs", events);
  constexpr double kLeastSeconds = 1e-6;
  const double hit = seconds_of(Source::kGpu);
  // The planner's formula for a load that overlaps the layers, solved for the load.
  const auto gib_per_s = [&](Source tier) {
    const double layers = weights.config.num_layers;
    const double load =
        std::min((seconds_of(tier) - hit) * layers, seconds_of(tier) - hit / layers);
    const Row& row = row_of(tier);
    return row.PerSample(row.bytes_loaded) / kGiB /
           std::max({load, row.stall_ms() / 1000, kLeastSeconds});
  };
  const double flops = ComputeMeter(weights.config).Count(cached).total();
  return Costs{.tflops = flops / 1e12 / std::max(seconds_of(std::nullopt) - hit, kLeastSeconds),
               .fixed_ms = 1000 * hit,
               .bus_gb_per_s = gib_per_s(Source::kCpu),
               .ssd_gb_per_s = gib_per_s(Source::kSsd),
               .origin = Costs::Origin::kMeasured,
               .known = {"tflops", "fixed_ms", "bus_gb_per_s", "ssd_gb_per_s"},
               .device = model.device()};
}

}  // namespace

Result<Costs> FindCosts(const Settings& settings, const Weights& weights) {
  Costs given = settings.workload.costs;
  given.device = settings.chosen.options.device;
  // Beside a replay only the hit rates are shown, and the costs change none unless they are
  // planned.
  const bool matter = settings.workload.simulate || given.origin == Costs::Origin::kMeasured ||
                      settings.chosen.options.restore == Restore::kAuto;
  if (given.origin == Costs::Origin::kStated || !matter) return given;
  LogInfo("measuring this machine's costs; for another machine, state them with --costs");
  Result<Costs> measured = MeasureCosts(settings, weights);
  if (measured.ok()) return measured;
  if (given.origin == Costs::Origin::kMeasured) return measured.status().At("--costs measure");
  LogWarning("the costs cannot be measured (%s); state them with --costs",
             measured.status().message());
  return given;
}

}  // namespace reckv::bench
