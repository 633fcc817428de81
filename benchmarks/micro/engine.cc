// The engine's targets. Each suite alternates the two things that it compares, and reports the
// median of their `ratio`.
#include "reckv/engine.h"

#include "benchmarks/micro/cache_rig.h"
#include "benchmarks/micro/compare.h"
#include "benchmarks/micro/narrow_model.h"
#include "benchmarks/replay/send_load.h"
#include "benchmarks/scenarios/requests.h"

namespace reckv::micro {
namespace {

using bench::LoadResult;
using bench::OfferedLoad;

// Users of 1,024 events, in a cache of their own.
class EngineRig {
 public:
  struct Shape {
    int hidden_size;
    int users;
    int candidates;
    double gpu_users;  // That the gpu tier has room for.
    bool has_ssd = false;
    Restore restore = Restore::kLoad;
  };

  explicit EngineRig(const Shape& shape)
      : options_(OptionsOf(shape, folder_)),
        model_(OrExit(
            bench::BenchModel::Open({ConfigOfWidth(shape.hidden_size)}, options_, /*seed=*/1))) {
    Reopen(0);
    for (int user = 0; user < shape.users; ++user) {
      const Request& request = requests_.emplace_back(
          bench::MakeRequest(model_.shape, 1, user, kUserEvents, shape.candidates));
      OrExit(model_.forward_with_kvcache({&request, 1}, cache()));
      OrExit(cache().Flush());
    }
  }

  // The SSD keeps its blocks, and the other tiers start empty.
  void Reopen(double ssd_mib_per_s) {
    engine_.reset();
    cache_.reset();
    options_.ssd_read_mb_per_s = ssd_mib_per_s;
    cache_.emplace(OrExit(KvCache::Open(options_, model_.kv_layout())));
    engine_.emplace(OrExit(Engine::Start(model_, &*cache_, options_)));
  }

  KvCache& cache() { return cache_.value(); }

  // Request i is that of `user(i)`, or by default of each user in turn.
  LoadResult Send(OfferedLoad load, const std::function<size_t(size_t)>& user = std::identity()) {
    load.make = [&](size_t index) { return requests_[user(index) % requests_.size()]; };
    load.seed = ++loads_;
    return OrExit(bench::SendLoad(engine_.value(), load));
  }
  double Throughput(const OfferedLoad& load) {
    const LoadResult result = Send(load);
    return static_cast<double>(result.Answered().size()) / result.seconds;
  }

 private:
  static Options OptionsOf(const Shape& shape, const cli::TemporaryFolder& folder) {
    const double user_gib = UserMiB(shape.hidden_size) / 1024;
    Options options = SsdOptions(folder, shape.has_ssd ? 1.1 * shape.users * user_gib : 0);
    options.gpu_cache_gb = shape.gpu_users * user_gib;
    options.cpu_cache_gb = shape.has_ssd ? 2 * user_gib : 0;
    options.restore = shape.restore;
    return options;
  }

  const cli::TemporaryFolder folder_ = DiskFolder();
  Options options_;
  const bench::BenchModel model_;
  std::vector<Request> requests_;
  std::optional<KvCache> cache_;
  std::optional<Engine> engine_;
  uint64_t loads_ = 0;
};

void BothWidths(benchmark::internal::Benchmark* suite) {
  suite->ArgName("hidden")->Arg(256)->Arg(1024);
}

// Every hit from an SSD that reads users as fast as the device scores them, against gpu hits.
void SsdAtTheDevicesPace(benchmark::State& state, Restore restore) {
  constexpr int kUsers = 24;
  const int hidden = static_cast<int>(state.range(0));
  const EngineRig::Shape shape = {hidden, kUsers, 256, /*gpu_users=*/8, /*has_ssd=*/true, restore};
  EngineRig tiered(shape);
  EngineRig resident({hidden, 8, 256, /*gpu_users=*/9});
  const OfferedLoad load = {.requests = hidden == 1024 ? 72U : 240U, .clients = 8};
  uint64_t ssd_tokens = 0;
  uint64_t other_tokens = 0;
  ReportRatios(state, 3, "per_s", [&] {
    const double baseline = resident.Throughput(load);
    tiered.Reopen(baseline * UserMiB(shape.hidden_size));
    const double figure = tiered.Throughput(load);
    const TokenCounts tokens = tiered.cache().Stats().tokens;
    ssd_tokens += tokens.ssd;
    other_tokens += tokens.gpu + tokens.cpu + tokens.computed;
    return std::pair(figure, baseline);
  });
  state.counters["ssd_share"] = 1.0 * ssd_tokens / (ssd_tokens + other_tokens);
}
BENCHMARK_CAPTURE(SsdAtTheDevicesPace, load, Restore::kLoad)
    ->Name("engine/ssd_pace/load")
    ->Apply(BothWidths)
    ->Apply(Once);
BENCHMARK_CAPTURE(SsdAtTheDevicesPace, automatic, Restore::kAuto)
    ->Name("engine/ssd_pace/auto")
    ->Apply(BothWidths)
    ->Apply(Once);

// The p99 of gpu hits at 30% of the capacity. One request in 20 is another user's, whose history
// takes 10 hits' time to come from the SSD, or in the baseline is resident.
void HitsBesideSlowLoads(benchmark::State& state, Restore restore) {
  constexpr size_t kRegulars = 4;
  constexpr size_t kOthers = 40;
  constexpr size_t kPeriod = 20;
  const EngineRig::Shape shape = {128,    kRegulars + kOthers, 64, kRegulars + kOthers + 4, true,
                                  restore};
  EngineRig rig(shape);
  const double capacity = rig.Throughput({.requests = 200, .clients = 4});
  const auto p99 = [&](size_t resident) {
    rig.Reopen(capacity / 10 * UserMiB(shape.hidden_size));
    rig.Send({.requests = resident});
    const LoadResult result = rig.Send(
        {.requests = kOthers * kPeriod, .rate = 0.3 * capacity},
        [=](size_t i) { return i % kPeriod == 0 ? kRegulars + i / kPeriod : i % kRegulars; });
    std::vector<double> hits_ms;
    for (size_t i = 0; i < result.latencies_ms.size(); ++i) {
      if (i % kPeriod != 0) hits_ms.push_back(result.latencies_ms[i].value());
    }
    return bench::Summarize(hits_ms).p99_ms;
  };
  ReportRatios(state, 3, "p99_ms", [&] {
    const double beside_loads = p99(kRegulars);
    return std::pair(beside_loads, p99(kRegulars + kOthers));
  });
}
BENCHMARK_CAPTURE(HitsBesideSlowLoads, load, Restore::kLoad)
    ->Name("engine/hits_beside_loads/load")
    ->Apply(Once);
BENCHMARK_CAPTURE(HitsBesideSlowLoads, automatic, Restore::kAuto)
    ->Name("engine/hits_beside_loads/auto")
    ->Apply(Once);

// 16 users with 16 candidates each, all at once against one at a time.
void Batching(benchmark::State& state) {
  EngineRig rig({static_cast<int>(state.range(0)), 16, 16, /*gpu_users=*/18});
  const size_t requests = state.range(0) == 1024 ? 96 : 640;
  ReportRatios(state, 5, "per_s", [&] {
    const double together = rig.Throughput({.requests = requests, .clients = 16});
    return std::pair(together, rig.Throughput({.requests = requests}));
  });
}
BENCHMARK(Batching)->Name("engine/batching")->Apply(BothWidths)->Apply(Once);

// Answers within their deadline at twice the capacity, against the capacity itself. The deadline
// is the time of 20 requests.
void Overload(benchmark::State& state) {
  EngineRig rig({128, 16, 64, /*gpu_users=*/18});
  std::vector<double> p99_shares;
  ReportRatios(state, 5, "per_s", [&] {
    const double capacity = rig.Throughput({.requests = 800, .clients = 16});
    const double deadline_ms = 20 * 1000 / capacity;
    const LoadResult result =
        rig.Send({.requests = 1600, .rate = 2 * capacity, .deadline_ms = deadline_ms});
    const std::vector<double> answered = result.Answered();
    p99_shares.push_back(bench::Summarize(answered).p99_ms / deadline_ms);
    const auto useful =
        std::ranges::count_if(answered, [&](double ms) { return ms <= deadline_ms; });
    return std::pair(static_cast<double>(useful) / result.seconds, capacity);
  });
  state.counters["p99_over_deadline"] = bench::Median(p99_shares);
}
BENCHMARK(Overload)->Name("engine/overload")->Apply(Once);

}  // namespace
}  // namespace reckv::micro
