#include "benchmarks/scenarios/sweep_sizes.h"

#include <algorithm>

#include "base/machine.h"
#include "base/status.h"
#include "base/units.h"
#include "benchmarks/common/block_sizes.h"
#include "runtime/index/block_geometry.h"

namespace reckv::bench {
namespace {

void Raise(uint64_t& most, uint64_t value) { most = std::max(most, value); }

double InputSlotsGiB(const ModelConfig& config, const Options& options) {
  const uint64_t pages = FromGiB(options.gpu_cache_gb) / BlockBytes(config, options, Tier::kGpu);
  const PoolShape pool = ShapeWithPages(options, LayoutFor(config, options),
                                        static_cast<int32_t>(std::min<uint64_t>(pages, kMaxSlots)));
  return ToGiB(pool.device_bytes() - pool.pool_bytes());
}

}  // namespace

SweepSizes::SweepSizes(const Settings& settings, const BenchModel& model,
                       std::span<const SweepPoint> points)
    : settings_(settings),
      model_(model),
      points_(points),
      longest_tokens_(model.shape.config.Tokens(settings.LongestRequestEvents())) {
  const int64_t page_size = settings.chosen.options.page_size;
  const int64_t pressure_blocks = settings.pressure_users * (longest_tokens_ / page_size);
  for (const SweepPoint& point : points) {
    const int64_t pages = point.batch_size * DivCeil(point.request_tokens, page_size);
    const int64_t blocks = point.batch_size * (point.request_tokens / page_size);
    Raise(fitted_.gpu, pages);
    Raise(fitted_.cpu, blocks);
    Raise(fitted_.ssd, blocks + pressure_blocks);
    if (point.cached_tokens == 0) continue;
    const int64_t cached_blocks = point.batch_size * (point.cached_tokens / page_size);
    Raise(needed_.gpu, pages);
    if (settings.pressure_users > 0) Raise(needed_.gpu, DivCeil(longest_tokens_, page_size));
    if (settings.Measures(Tier::kCpu)) Raise(needed_.cpu, cached_blocks);
    if (settings.Measures(Tier::kSsd)) Raise(needed_.ssd, cached_blocks + pressure_blocks);
  }
}

double SweepSizes::SizeFor(Tier tier, uint64_t blocks) const {
  return GiBFor(model_.shape.config, settings_.chosen.options, tier, blocks);
}

Options SweepSizes::Fit() const {
  Options options = settings_.chosen.options;
  for (const TierInfo& tier : kTiers) {
    if (settings_.chosen.given.contains(tier.size_option)) continue;
    if (tier.tier == Tier::kSsd && !settings_.Measures(Tier::kSsd)) continue;
    options.*tier.size_gb = SizeFor(tier.tier, fitted_.*tier.blocks);
  }
  return options;
}

Status SweepSizes::CheckMemory(const Options& options, int caches) const {
  const bool on_cpu = model_.device() == "cpu";
  double work_gib = 0;
  for (const SweepPoint& point : points_) {
    const int64_t rows = point.request_tokens + settings_.num_candidates;
    const int64_t batch_rows = rows * point.batch_size;
    // The ids of the requests, which exist twice and grow by doubling, and two sets of logits.
    const double bytes =
        4.0 * sizeof(int64_t) * batch_rows +
        2.0 * sizeof(float) * model_.num_outputs() * settings_.num_candidates * point.batch_size;
    const uint64_t workspace_bytes =
        on_cpu ? PassBudget(model_.shape.config).PeakBytes(batch_rows, point.request_tokens) : 0;
    work_gib = std::max(work_gib, bytes / kGiB + ToGiB(workspace_bytes));
  }
  const double gpu_gib = on_cpu ? caches * options.gpu_cache_gb : 0;
  if (on_cpu) work_gib += caches * InputSlotsGiB(model_.shape.config, options);
  const double cpu_gib = caches * options.cpu_cache_gb;
  const double available_gib = ToGiB(AvailableMemoryBytes());
  if (work_gib + gpu_gib + cpu_gib <= available_gib) return {};
  return ResourceExhausted(
      "the run needs %.2f GiB of memory (gpu_cache_gb %.6g, cpu_cache_gb %.6g, and %.2f to work on "
      "--history-len %d at --batch-size %d), but %.2f GiB is available; lower those",
      work_gib + gpu_gib + cpu_gib, gpu_gib, cpu_gib, work_gib,
      std::ranges::max(settings_.history_lens), std::ranges::max(settings_.batch_sizes),
      available_gib);
}

Status SweepSizes::CheckTiers(const Options& options, const BlockCounts& capacity) const {
  for (const TierInfo& tier : kTiers) {
    if (capacity.*tier.blocks >= needed_.*tier.blocks) continue;
    return InvalidArgument(
        "%s is %g, which holds %d blocks, but the scenarios need %d there; give at least %g, or "
        "leave it unset to fit the run",
        tier.size_option, options.*tier.size_gb, capacity.*tier.blocks, needed_.*tier.blocks,
        SizeFor(tier.tier, needed_.*tier.blocks));
  }
  return CheckPressure(capacity);
}

// While a block is in the gpu tier, a flush can bring it back into the host tier. So the users must
// fill first the one and then the other, and only the user in the middle counts for both.
Status SweepSizes::CheckPressure(const BlockCounts& capacity) const {
  if (settings_.pressure_users == 0 || needed_.ssd == 0) return {};
  const uint64_t blocks = longest_tokens_ / settings_.chosen.options.page_size;
  const uint64_t partial = longest_tokens_ % settings_.chosen.options.page_size != 0 ? 1 : 0;
  const uint64_t users = DivCeil(capacity.gpu - partial, blocks) +
                         std::max<uint64_t>(DivCeil(capacity.cpu, blocks), 1) - 1;
  if (static_cast<uint64_t>(settings_.pressure_users) >= users) return {};
  return InvalidArgument(
      "--ssd-pressure-users is %d, too few at %d blocks each to push a history out of %d gpu and "
      "%d cpu blocks; give at least %d, or smaller tiers",
      settings_.pressure_users, blocks, capacity.gpu, capacity.cpu, users);
}

}  // namespace reckv::bench
