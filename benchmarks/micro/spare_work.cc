// What spare work gains and costs: through a release, and with prefetches. The suites under engine/
// run on the CPU device. Those under paced/ run on a paced GPU, and their figures are modelled.
#include <random>
#include <thread>

#include "base/status.h"
#include "benchmarks/micro/compare.h"
#include "benchmarks/micro/narrow_model.h"
#include "benchmarks/paced/paced_gpu.h"
#include "benchmarks/replay/send_load.h"
#include "benchmarks/scenarios/requests.h"
#include "serving/rollout.h"

namespace reckv::micro {
namespace {

// Two versions of a model over one cache, whose users have 1,024 events.
class VersionsRig {
 public:
  struct Shape {
    bool paced;
    int hidden_size;
    int candidates;
    size_t users = 0;     // So many call again and again.
    size_t requests = 0;  // A p99 is taken over about so many.
  };

  // The gpu tier has room for so many histories. There is no other, so what it evicts is lost.
  VersionsRig(const Shape& shape, double histories)
      : shape_(shape),
        weights_(OrExit(RandomWeights(ConfigOfWidth(shape.hidden_size), 1))),
        options_({.device = "cpu",
                  .gpu_cache_gb = histories * UserMiB(shape.hidden_size) / 1024,
                  .cpu_cache_gb = 0}),
        old_model_(Open(weights_)),
        new_model_(Open(OrExit(RandomWeights(ConfigOfWidth(shape.hidden_size), 2)))),
        cache(OrExit(shape.paced ? machine_.OpenCache(options_, old_model_.kv_layout())
                                 : KvCache::Open(options_, old_model_.kv_layout()))),
        new_cache_(OrExit(cache.Share(new_model_.kv_layout()))) {}

  Engine StartOld() const { return OrExit(Engine::Start(old_model_, &cache, options_)); }
  Engine StartNew() const { return OrExit(Engine::Start(new_model_, &new_cache_, options_)); }

  Request RequestOf(size_t user) const {
    return bench::MakeRequest(weights_, 1, user, kUserEvents, shape_.candidates);
  }
  Request AnyRegular() { return RequestOf(random_() % shape_.users); }

  // Leaves the regular users' blocks of `engine` in the cache, and no others.
  void WarmRegulars(Engine& engine) {
    OrExit(cache.Evict(Tier::kGpu));
    const auto each = [&](size_t index) { return RequestOf(index % shape_.users); };
    OrExit(bench::SendLoad(engine, {.requests = 2 * shape_.users, .make = each}));
  }

  double UncachedMs(size_t samples = 9) const {
    const Request request = RequestOf(0);
    std::vector<double> ms(samples);
    for (double& one : ms)
      one = Milliseconds([&] { OrExit(old_model_.forward_nokvcache({&request, 1})); });
    return bench::Median(ms);
  }

 private:
  Model Open(const Weights& weights) const {
    return OrExit(shape_.paced ? machine_.OpenModel(weights, options_)
                               : MakeModel(weights, options_));
  }

  const Shape shape_;
  const bench::PacedMachine machine_{1, {}};
  const Weights weights_;
  const Options options_;
  const Model old_model_;
  const Model new_model_;

 public:
  KvCache cache;

 private:
  const KvCache new_cache_;
  std::mt19937_64 random_{1};
};

constexpr VersionsRig::Shape kOnCpu = {false, 128, 64, /*users=*/100, /*requests=*/500};
constexpr VersionsRig::Shape kOnPacedGpu = {true, 1024, 256, /*users=*/400, /*requests=*/2000};

double P99(const bench::LoadResult& result) { return bench::Summarize(result.Answered()).p99_ms; }

// The p99 while every user moves to retrained weights, at 1.5 times the rate of uncached passes,
// over one such pass. `steady_ratio` is the same without a release, and `switch_ratio` for a switch
// at once.
void Release(benchmark::State& state, const VersionsRig::Shape& shape) {
  VersionsRig rig(shape, 2.1 * shape.users);
  std::vector<double> steady_ratios;
  std::vector<double> switch_ratios;
  std::vector<double> moved_shares;
  uint64_t seed = 0;
  ReportRatios(state, 3, "ms", [&] {
    const double uncached_ms = rig.UncachedMs();
    bench::OfferedLoad load = {.requests = shape.requests,
                               .make = [&](size_t) { return rig.AnyRegular(); },
                               .rate = 1500 / uncached_ms,
                               .seed = ++seed};
    Engine old_engine = rig.StartOld();
    Engine new_engine = rig.StartNew();
    rig.WarmRegulars(old_engine);
    switch_ratios.push_back(P99(OrExit(bench::SendLoad(new_engine, load))) / uncached_ms);
    rig.WarmRegulars(old_engine);
    steady_ratios.push_back(P99(OrExit(bench::SendLoad(old_engine, load))) / uncached_ms);

    const std::array<serving::Rollout::Version, 2> versions = {
        {{&old_engine, 1}, {&new_engine, 2}}};
    serving::Rollout rollout;
    size_t sent = 0;
    size_t lately_on_new = 0;
    load.route = [&](const Request& request) -> Engine& {
      const size_t version =
          rollout.Route(versions, {&request, 1}, std::chrono::steady_clock::now());
      lately_on_new += ++sent > shape.requests - shape.users ? version : 0;
      return *versions[version].engine;
    };
    const bench::LoadResult result = OrExit(bench::SendLoad(new_engine, load));
    moved_shares.push_back(1.0 * lately_on_new / shape.users);
    state.counters["shed"].value += load.requests - result.Answered().size();
    return std::pair(P99(result), uncached_ms);
  });
  state.counters["steady_ratio"] = bench::Median(steady_ratios);
  state.counters["switch_ratio"] = bench::Median(switch_ratios);
  state.counters["moved_share"] = bench::Median(moved_shares);  // Among the last requests.
}
BENCHMARK_CAPTURE(Release, cpu, kOnCpu)->Name("engine/release")->Apply(Once);
BENCHMARK_CAPTURE(Release, paced, kOnPacedGpu)->Name("paced/release")->Apply(Once);

// The time in which an idle engine prefetches a new user, over an uncached pass.
void PrefetchCost(benchmark::State& state, bool paced) {
  VersionsRig rig({paced, static_cast<int>(state.range(0)), 64}, /*histories=*/2);
  Engine engine = rig.StartOld();
  size_t user = 0;
  const auto prefetch = [&] {
    OrExit(engine.Prefetch(rig.RequestOf(++user)));
    while (engine.Stats().prefetches.pending > 0)
      std::this_thread::sleep_for(std::chrono::microseconds(paced ? 20 : 300));
  };
  Compare(
      state, {.rounds = 30, .budget_ms = 4000}, [&] { return Milliseconds(prefetch); },
      [&] { return rig.UncachedMs(1); });
}
BENCHMARK_CAPTURE(PrefetchCost, cpu, false)
    ->Name("engine/prefetch_cost")
    ->ArgName("hidden")
    ->Arg(128)
    ->Arg(256)
    ->Arg(1024)
    ->Apply(Once);
BENCHMARK_CAPTURE(PrefetchCost, paced, true)
    ->Name("paced/prefetch_cost")
    ->ArgName("hidden")
    ->Arg(1024)
    ->Apply(Once);

// The p99 of new users at 40% of the rate of uncached passes, when each is announced four passes'
// time ahead, over that of the same arrivals unannounced.
void Announced(benchmark::State& state, const VersionsRig::Shape& shape) {
  VersionsRig rig(shape, shape.users);
  Engine engine = rig.StartOld();
  uint64_t seed = 0;
  size_t first_user = 0;
  ReportRatios(state, 3, "p99_ms", [&] {
    const double uncached_ms = rig.UncachedMs();
    bench::OfferedLoad load = {.requests = shape.requests,
                               .make = [&](size_t i) { return rig.RequestOf(first_user + i); },
                               .rate = 400 / uncached_ms,
                               .seed = ++seed};
    const auto p99 = [&](double lead_ms) {
      load.prefetch_lead_ms = lead_ms;
      first_user += load.requests;
      return P99(OrExit(bench::SendLoad(engine, load)));
    };
    const double unannounced = p99(0);
    return std::pair(p99(4 * uncached_ms), unannounced);
  });
  state.counters["late_share"] = engine.Stats().prefetches.late / (3.0 * shape.requests);
}
BENCHMARK_CAPTURE(Announced, cpu, kOnCpu)->Name("engine/announced")->Apply(Once);
BENCHMARK_CAPTURE(Announced, paced, kOnPacedGpu)->Name("paced/announced")->Apply(Once);

// The p99 of hits that keep the device 30% busy, while users who never come are announced at twice
// the rate of uncached passes, over that without them. The hits' blocks fill half of the tier.
void PrefetchFlood(benchmark::State& state, const VersionsRig::Shape& shape) {
  VersionsRig rig(shape, 2.0 * shape.users);
  std::vector<double> prefetch_rates;
  uint64_t seed = 0;
  ReportRatios(state, 3, "p99_ms", [&] {
    Engine engine = rig.StartOld();
    rig.WarmRegulars(engine);
    const Duration gap = FromSeconds(rig.UncachedMs() / 2000);
    bench::OfferedLoad load = {
        .requests = 100, .make = [&](size_t) { return rig.AnyRegular(); }, .seed = ++seed};
    load.rate = 0.3 * load.requests / OrExit(bench::SendLoad(engine, load)).seconds;
    load.requests = 2 * shape.requests;
    const double alone = P99(OrExit(bench::SendLoad(engine, load)));

    const std::jthread flood([&](const std::stop_token& stop) {
      Time due = std::chrono::steady_clock::now();
      for (size_t stranger = shape.users; !stop.stop_requested(); ++stranger) {
        std::this_thread::sleep_until(due += gap);
        OrExit(engine.Prefetch(rig.RequestOf(stranger)));
      }
    });
    const uint64_t computed = rig.cache.Stats().tokens.computed;
    const bench::LoadResult flooded = OrExit(bench::SendLoad(engine, load));
    state.counters["lost_tokens"].value += rig.cache.Stats().tokens.computed - computed;
    prefetch_rates.push_back(engine.Stats().prefetches.ready / flooded.seconds);
    return std::pair(P99(flooded), alone);
  });
  state.counters["prefetched_per_s"] = bench::Median(prefetch_rates);
}
BENCHMARK_CAPTURE(PrefetchFlood, cpu, kOnCpu)->Name("engine/prefetch_flood")->Apply(Once);
BENCHMARK_CAPTURE(PrefetchFlood, paced, kOnPacedGpu)->Name("paced/prefetch_flood")->Apply(Once);

}  // namespace
}  // namespace reckv::micro
