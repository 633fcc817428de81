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

// The search for a hit rate ends when a size that misses it is this near to one that reaches it.
constexpr double kTolerance = 1.02;
// A smaller tier is as good as a larger one if it adds at most this share to the machines, and
// gives up at most this share of the machines that are saved.
constexpr double kNegligible = 0.05;
// A smaller codec is worth a quarter of the time that the quickest would save.
constexpr double kShareForSize = 0.75;
// Exact scores are worth half of it.
constexpr double kShareForExactness = 0.5;

struct CodecChoice {
  OffloadCodec codec;
  uint64_t block_bytes;
  double saved_ms;
};

// If none saves any time, it is the one that loses least.
OffloadCodec BestCodec(std::vector<CodecChoice> codecs) {
  const auto quickest = [&] { return std::ranges::max(codecs, {}, &CodecChoice::saved_ms); };
  const CodecChoice overall = quickest();
  if (overall.saved_ms <= 0) return overall.codec;
  const auto exact = [](const CodecChoice& one) {
    return RoundingOf(one.codec) == OffloadCodec::kNone;
  };
  if (std::ranges::any_of(codecs, [&](const CodecChoice& one) {
        return exact(one) && one.saved_ms >= kShareForExactness * overall.saved_ms;
      })) {
    std::erase_if(codecs, std::not_fn(exact));
  }
  const double enough = kShareForSize * quickest().saved_ms;
  std::erase_if(codecs, [&](const CodecChoice& one) { return one.saved_ms < enough; });
  return std::ranges::min(codecs, {}, &CodecChoice::block_bytes).codec;
}

// A smaller drive would wear out within its warranty.
double FlashGiB(const SimulatedPoint& point) {
  return std::max(point.options.ssd_cache_gb, point.ssd_gb_per_day / kDriveWritesPerDay);
}

// Both counts are before rounding.
bool Pays(const Simulator& simulator, double machines, double otherwise) {
  const bool saves_one = simulator.Whole(machines) < simulator.Whole(otherwise);
  return machines <= (saves_one ? 1 - kLeastSaving : 0.5) * otherwise;
}

Advice Equip(const Simulator& simulator, const TierChoice& choice, double machines) {
  const SimulatedPoint& point = choice.point;
  const double uncached = simulator.Busy(point.uncached_mean_ms);
  Advice advice = {.facts = simulator.traffic().workload().facts,
                   .demand = simulator.traffic().demand(),
                   .choice = choice,
                   .machines = simulator.Whole(machines),
                   .uncached_machines = simulator.Whole(uncached),
                   .pays = Pays(simulator, machines, uncached),
                   .each = point.options};
  // With --replicas, the point's sizes are one replica's already.
  const double share = simulator.replicas() / advice.machines;
  for (const TierInfo& tier : kTiers)
    advice.each.*tier.size_gb = Typable(share * point.options.*tier.size_gb);
  advice.each.ssd_write_gb_per_day = Typable(share * point.options.ssd_write_gb_per_day);
  if (share < 1)
    advice.each.gpu_cache_gb = std::max(advice.each.gpu_cache_gb, simulator.LeastGpuGiB());
  advice.flash_gb = Typable(share * FlashGiB(point));
  advice.flash_gb_per_day = share * point.ssd_gb_per_day;
  return advice;
}

class Adviser {
 public:
  Adviser(const Settings& settings, const Simulator& simulator, SimulatedPoint given)
      : settings_(settings), simulator_(simulator), base_{.point = std::move(given)} {
    for (const Source tier : kCacheTiers) {
      if (IsFixed(settings, tier)) continue;
      base_.point.size_gb(tier) = tier == Source::kGpu ? simulator.LeastGpuGiB() : 0;
      if (tier == Source::kGpu && !simulator.costs().has_gpu()) continue;
      // Replicas would share a store, which the simulator cannot show.
      if (tier != Source::kRemote || simulator.replicas() == 1) open_.push_back(tier);
    }
  }

  Result<Advice> Run() && {
    std::vector<SimulatedPoint> largest = {base_.point};
    for (const Source tier : open_) largest.push_back(Draft(tier).point);
    RECKV_RETURN_IF_ERROR(simulator_.CountThreads(largest).status());
    Simulate(base_);
    base_.hit = simulator_.ProjectHit(base_.tier, base_.point.options);

    std::vector<TierChoice> plans = PlansForTarget();
    std::vector<TierChoice> choices = plans;
    std::erase_if(choices, [](const TierChoice& plan) { return !plan.reaches; });
    TierChoice best = Choose(choices);
    if (!best.reaches || !Equip(simulator_, best, Machines(best)).pays) {
      choices = CheapestPlans();
      best = Choose(choices);
      if (plans.empty()) plans = choices;
    }
    Advice advice = Equip(simulator_, best, Machines(best));
    // However few its users, a machine needs room for the requests that it is serving.
    Options& each = advice.each;
    each.gpu_cache_gb = std::max(each.gpu_cache_gb, Options().gpu_cache_gb);
    if (each.cpu_cache_gb > 0)
      each.cpu_cache_gb = std::max(each.cpu_cache_gb, simulator_.LeastGpuGiB());
    advice.plans = std::move(plans);
    for (TierChoice& plan : advice.plans) plan.machines = simulator_.Whole(Machines(plan));
    return advice;
  }

 private:
  // The base with that tier at a size that never evicts, and not yet simulated.
  TierChoice Draft(Source tier) const {
    TierChoice plan = {.tier = tier, .point = base_.point};
    Options& options = plan.point.options;
    if (tier > Source::kCpu && !IsFixed(settings_, Source::kCpu))
      options.cpu_cache_gb = options.gpu_cache_gb;
    if (tier != Source::kGpu && !settings_.chosen.given.contains("offload_codec")) {
      std::vector<CodecChoice> codecs;
      using enum OffloadCodec;
      for (const OffloadCodec codec : {kNone, kInputs, kInt8, kInputsInt8}) {
        options.offload_codec = codec;
        if (!simulator_.Stores(options)) continue;
        codecs.push_back({codec, simulator_.BlockBytesIn(tier, options),
                          simulator_.ProjectHit(tier, options).saved_ms()});
      }
      options.offload_codec = BestCodec(codecs);
    }
    plan.hit = simulator_.ProjectHit(tier, options);
    plan.point.size_gb(tier) = simulator_.AmpleGiB(tier, options);
    return plan;
  }

  void Simulate(TierChoice& plan) {
    SimulatedPoint& point = plan.point;
    progress_.Starting("simulating %g GiB in %s", point.size_gb(plan.tier),
                       InfoOf(plan.tier).in_words);
    simulator_.Run(point);
    const double target = settings_.workload.target_hit_rate;
    plan.reaches = target > 0 && HitRate(point.tokens, simulator_.traffic().demand()) >= target;
    plan.read_gb_per_s = simulator_.ReadGiBPerSecond(plan.tier, point);
  }

  TierChoice Resized(TierChoice plan, double gib) {
    plan.point.size_gb(plan.tier) = Typable(gib);
    Simulate(plan);
    return plan;
  }

  double BlockGiB(const TierChoice& plan) const {
    return ToGiB(simulator_.BlockBytesIn(plan.tier, plan.point.options));
  }
  double LeastGiB(const TierChoice& plan) const {
    return plan.tier == Source::kGpu ? simulator_.LeastGpuGiB() : BlockGiB(plan);
  }
  // The most that a tier can be in a fleet that has so many machines.
  double RoomGiB(Source tier, double machines) const {
    return kMachineGiB[static_cast<size_t>(tier)] * simulator_.Whole(machines) /
           simulator_.replicas();
  }

  // The machines that the plan keeps busy, or those that it takes to hold its tiers if they cannot.
  double Machines(const TierChoice& plan) const {
    const double busy = simulator_.Busy(plan.point.work_ms);
    double machines = busy;
    for (const Source tier : open_) {
      const double gib = tier == Source::kSsd ? FlashGiB(plan.point) : plan.point.size_gb(tier);
      if (gib <= RoomGiB(tier, busy)) continue;
      machines =
          std::max(machines, gib * simulator_.replicas() / kMachineGiB[static_cast<size_t>(tier)]);
    }
    return machines;
  }

  bool PaysOver(const TierChoice& plan, const TierChoice& simpler) const {
    return Pays(simulator_, Machines(plan), Machines(simpler));
  }

  // Each tier must save its share over the simpler choices before it.
  TierChoice Choose(const std::vector<TierChoice>& plans) const {
    const TierChoice* best = &base_;
    for (const TierChoice& plan : plans) {
      if (PaysOver(plan, *best)) best = &plan;
    }
    return *best;
  }

  // For each open tier, the least that reaches the hit rate, whether or not that pays.
  std::vector<TierChoice> PlansForTarget() {
    const Demand& demand = simulator_.traffic().demand();
    const double target = settings_.workload.target_hit_rate;
    std::vector<TierChoice> plans;
    if (target == 0 || Share(demand.reusable_tokens, demand.tokens) < target) return plans;
    double blocks = 0;  // Every tier needs about as many as the one before.
    for (const Source tier : open_) {
      TierChoice best = Draft(tier);
      const double& high = best.point.size_gb(tier);
      double low = LeastGiB(best);
      const auto attempt = [&](double gib) {
        if (Typable(gib) <= low || Typable(gib) >= high) return false;
        const TierChoice trial = Resized(best, gib);
        if (trial.reaches) best = trial;
        if (!trial.reaches) low = Typable(gib);
        return true;
      };
      if (base_.reaches) {
        best.point = base_.point;
        best.reaches = true;
      }
      for (const double factor : {1.0, 0.99, 1.01}) attempt(factor * blocks * BlockGiB(best));
      if (!best.reaches) Simulate(best);
      while (best.reaches && high > low * kTolerance &&
             attempt(std::max(high / 4, std::sqrt(low * high)))) {
      }
      blocks = high / BlockGiB(best);
      plans.push_back(best);
    }
    return plans;
  }

  // Halves the tier, from the most that a fleet without a cache could hold, until that costs
  // machines. Then it looks between the steps.
  TierChoice Cheapest(Source tier) {
    const TierChoice draft = Draft(tier);
    constexpr double kTypableRounding = 1.01;  // It must not round up into another machine.
    const double top =
        std::min(draft.point.size_gb(tier), RoomGiB(tier, Machines(base_)) / kTypableRounding);
    std::vector<TierChoice> tried = {Resized(draft, top)};
    const auto good = [&](const TierChoice& plan) {
      return std::ranges::all_of(tried, [&](const TierChoice& other) {
        const double saved = std::max(Machines(base_) - Machines(other), 0.0);
        return Machines(plan) - Machines(other) <= kNegligible * std::min(Machines(other), saved) &&
               simulator_.Whole(Machines(plan)) <=
                   (1 + kNegligible) * simulator_.Whole(Machines(other));
      });
    };
    const auto least = [&] {
      return std::ranges::min(tried, {}, [&](const TierChoice& plan) {
        return std::pair(!good(plan), plan.point.size_gb(tier));
      });
    };
    // A smaller tier saves less work still.
    if (tried.back().point.work_ms > (1 - kLeastSaving) * base_.point.work_ms) return tried.back();
    for (double gib = top / 2; gib >= LeastGiB(draft) && good(tried.back()); gib /= 2)
      tried.push_back(Resized(draft, gib));
    for (const double power : {0.5, 0.25, 0.125}) {
      const double found = least().point.size_gb(tier);
      for (const double gib : {found / std::exp2(power), found * std::exp2(power)}) {
        if (gib >= LeastGiB(draft) && gib < top) tried.push_back(Resized(draft, gib));
      }
    }
    return least();
  }

  // One for each open tier of a machine. If memory and flash both pay, the last has the two.
  std::vector<TierChoice> CheapestPlans() {
    std::vector<TierChoice> plans;
    if (simulator_.traffic().demand().reusable_tokens == 0) return plans;
    double memory_gb = 0;
    for (const Source tier : open_) {
      if (tier == Source::kRemote) continue;
      const TierChoice plan = plans.emplace_back(Cheapest(tier));
      if (!PaysOver(plan, base_)) continue;
      if (tier == Source::kCpu) memory_gb = plan.point.options.cpu_cache_gb;
      if (tier != Source::kSsd || memory_gb == 0) continue;
      TierChoice both = plan;
      both.point.options.cpu_cache_gb = std::min(memory_gb, RoomGiB(Source::kCpu, Machines(plan)));
      Simulate(both);
      if (PaysOver(both, plan)) plans.back() = both;
    }
    return plans;
  }

  const Settings& settings_;
  const Simulator& simulator_;
  TierChoice base_;  // Only the sizes that were given, and room for the longest history.
  std::vector<Source> open_;
  Progress progress_;
};

}  // namespace

Result<Advice> Advise(const Settings& settings, const Simulator& simulator,
                      const SimulatedPoint& given) {
  return Adviser(settings, simulator, given).Run();
}

Advice AdviceFor(const Simulator& simulator, const SimulatedPoint& point) {
  return Equip(simulator, {.point = point}, simulator.Busy(point.work_ms));
}

}  // namespace reckv::bench
