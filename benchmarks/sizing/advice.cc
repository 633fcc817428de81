#include "benchmarks/sizing/advice.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "base/status.h"
#include "base/units.h"
#include "benchmarks/common/progress.h"
#include "device/codec.h"

namespace reckv::bench {
namespace {

// A search ends when a size that misses the target is this near to one that reaches it.
constexpr double kTolerance = 1.02;
// Where the target is out of reach, the last so much of the hit rate is not worth its size.
constexpr double kNegligibleHitRate = 0.001;
// A smaller codec is worth a quarter of the time that the quickest would save.
constexpr double kShareForSize = 0.75;
// Exact scores are worth half of it.
constexpr double kShareForExactness = 0.5;
// So much host memory is to be had in an ordinary server, and it neither wears nor lags.
constexpr double kModestHostGiB = 128;

// If none saves any time, it is the one that loses least.
OffloadCodec BestCodec(std::vector<TierChoice::Codec> codecs) {
  const auto saving = [](const TierChoice::Codec& one) { return one.hit.saved_ms(); };
  const auto quickest = [&] { return std::ranges::max(codecs, {}, saving); };
  const TierChoice::Codec overall = quickest();
  if (!overall.hit.pays()) return overall.codec;
  const auto exact = [](const TierChoice::Codec& one) {
    return RoundingOf(one.codec) == OffloadCodec::kNone;
  };
  if (std::ranges::any_of(codecs, [&](const TierChoice::Codec& one) {
        return exact(one) && saving(one) >= kShareForExactness * saving(overall);
      })) {
    std::erase_if(codecs, std::not_fn(exact));
  }
  const double enough = kShareForSize * saving(quickest());
  std::erase_if(codecs, [&](const TierChoice::Codec& one) { return saving(one) < enough; });
  return std::ranges::min(codecs, {}, &TierChoice::Codec::size_gb).codec;
}

class Adviser {
 public:
  Adviser(const Settings& settings, const Simulator& simulator, const SimulatedPoint& given)
      : settings_(settings), simulator_(simulator), given_(given) {}

  // The plan with its tier at a size that never evicts, and not yet simulated.
  TierChoice Draft(Source tier) const {
    TierChoice plan = {.tier = tier, .point = given_};
    SimulatedPoint& point = plan.point;
    for (const Source other : kCacheTiers) {
      if (IsFixed(settings_, other)) continue;
      point.size_gb(other) = 0;
      if (other == Source::kGpu) point.size_gb(other) = simulator_.LeastGpuGiB();
      if (other == Source::kCpu && tier > other) point.size_gb(other) = point.size_gb(Source::kGpu);
    }
    if (tier != Source::kGpu) ChooseCodec(plan);
    plan.hit = simulator_.ProjectHit(tier, point.options);
    point.size_gb(tier) = simulator_.AmpleGiB(tier, point.options);
    return plan;
  }

  // Shrinks the tier by quarters until the hit rate falls short, and then bisects.
  void Shrink(TierChoice& plan) const {
    const Demand& demand = simulator_.traffic().demand();
    SimulatedPoint& best = plan.point;
    simulator_.Run(best);
    const double target = settings_.workload.target_hit_rate;
    plan.reaches = HitRate(best.tokens, demand) >= target;
    const double goal = plan.reaches ? target : HitRate(best.tokens, demand) - kNegligibleHitRate;

    Progress progress;
    const auto suffices = [&](double gib) {
      progress.Starting("simulating %g GiB in %s", gib, InfoOf(plan.tier).in_words);
      SimulatedPoint trial = best;
      trial.size_gb(plan.tier) = gib;
      simulator_.Run(trial);
      if (HitRate(trial.tokens, demand) < goal) return false;
      best = std::move(trial);
      return true;
    };
    const double& high = best.size_gb(plan.tier);
    const double block_gib = ToGiB(simulator_.BlockBytesIn(plan.tier, best.options));
    const double least = plan.tier == Source::kGpu ? simulator_.LeastGpuGiB() : 0;
    for (double low = suffices(least) ? high : least;
         high > std::max(low * kTolerance, block_gib);) {
      const double middle = Typable(std::max(high / 4, std::sqrt(low * high)));
      if (middle >= high) break;
      if (!suffices(middle)) low = middle;
    }

    plan.gpu_holds_one_history = best.options.gpu_cache_gb == simulator_.LeastGpuGiB();
    const double blocks_read = Share(best.tokens.*InfoOf(plan.tier).tokens, best.options.page_size);
    plan.read_gb_per_s = simulator_.scale() * blocks_read * block_gib / simulator_.seconds();
    for (TierChoice::Codec& codec : plan.codecs) codec.size_gb *= high / block_gib;
  }

 private:
  // Leaves the size of one block in each Codec::size_gb.
  void ChooseCodec(TierChoice& plan) const {
    if (settings_.chosen.given.contains("offload_codec")) return;
    using enum OffloadCodec;
    for (const OffloadCodec codec : {kNone, kInputs, kInt8, kInputsInt8}) {
      Options options = plan.point.options;
      options.offload_codec = codec;
      if (!simulator_.Stores(options)) continue;
      plan.codecs.push_back({codec, ToGiB(simulator_.BlockBytesIn(plan.tier, options)),
                             simulator_.ProjectHit(plan.tier, options)});
    }
    plan.point.options.offload_codec = BestCodec(plan.codecs);
  }

  const Settings& settings_;
  const Simulator& simulator_;
  const SimulatedPoint& given_;
};

// If no size is open, the lowest tier may still be larger than it need be.
std::vector<Source> TiersToSize(const Settings& settings, const SimulatedPoint& given) {
  std::vector<Source> tiers;
  for (const Source tier : kCacheTiers) {
    if (!IsFixed(settings, tier)) tiers.push_back(tier);
  }
  if (tiers.empty() || tiers.front() == Source::kRemote) {
    if (const Source lowest = LowestTier(given); tiers.empty() || lowest != tiers.front())
      tiers.insert(tiers.begin(), lowest);
  }
  return tiers;
}

// The plans that come nearest to the target, of those the ones that pay, and of those the cheapest.
size_t Recommend(const Advice& advice, const Demand& demand) {
  const auto merit = [&](const TierChoice& plan) {
    const double size_gb = plan.point.size_gb(plan.tier);
    // By Source. A GiB costs least on flash, then in memory here, in other machines, and on a GPU.
    int cheapness = std::array{0, 2, 3, 1}[static_cast<size_t>(plan.tier)];
    if (plan.tier == Source::kCpu && size_gb <= kModestHostGiB) cheapness = 4;
    // Then the tiers above it suffice, and their own plans are smaller.
    const bool needless = size_gb == 0 && plan.tier > Source::kCpu;
    const double reached = std::min(HitRate(plan.point.tokens, demand), advice.target_hit_rate);
    return std::tuple(std::round(100 * reached) + (plan.reaches ? 1 : 0), !needless,
                      plan.hit.pays() || size_gb == 0, cheapness);
  };
  return std::ranges::max_element(advice.plans, {}, merit) - advice.plans.begin();
}

}  // namespace

Result<Advice> Advise(const Settings& settings, const Simulator& simulator,
                      const SimulatedPoint& given) {
  const Adviser adviser(settings, simulator, given);
  Advice advice = {.target_hit_rate = settings.workload.target_hit_rate};
  std::vector<SimulatedPoint> largest;
  for (const Source tier : TiersToSize(settings, given))
    largest.push_back(advice.plans.emplace_back(adviser.Draft(tier)).point);
  RECKV_ASSIGN_OR_RETURN(const size_t threads, simulator.CountThreads(largest));
  RunJobs(advice.plans.size(), threads, [&](size_t i) { adviser.Shrink(advice.plans[i]); });
  advice.recommended = Recommend(advice, simulator.traffic().demand());
  return advice;
}

}  // namespace reckv::bench
