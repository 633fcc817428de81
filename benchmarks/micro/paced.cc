// The real engine, cache and threads over paced GPUs. Every figure here is modelled.
#include <atomic>
#include <ctime>
#include <random>
#include <thread>

#include "base/status.h"
#include "base/units.h"
#include "benchmarks/micro/compare.h"
#include "benchmarks/paced/paced_gpu.h"
#include "benchmarks/paced/simulated_engine.h"
#include "benchmarks/replay/send_load.h"
#include "benchmarks/scenarios/requests.h"
#include "hstu/weights/random_weights.h"

namespace reckv::micro {
namespace {

using bench::PacedCosts;
using bench::PacedCounts;

// Users of the default model, whose histories have 64 blocks.
class PacedRig {
 public:
  static constexpr int kBlocks = 64;
  static constexpr double kUserBytes = 64.0 * kMiB;

  struct Shape {
    int users;
    int gpu_users;  // Each gpu tier has room for so many.
    bool has_host_tier = false;
    Restore restore = Restore::kAuto;
    int candidates = 256;
    int gpus = 1;
    PacedCosts costs = {};
  };

  explicit PacedRig(const Shape& shape)
      : machine(shape.gpus, shape.costs),
        options({.gpu_cache_gb = shape.gpu_users * kUserBytes / kGiB,
                 .cpu_cache_gb = shape.has_host_tier ? (shape.users + 1) * kUserBytes / kGiB : 0,
                 .restore = shape.restore}),
        model(OrExit(machine.OpenModel(DefaultWeights(), options))),
        cache(OrExit(machine.OpenCache(options, model.kv_layout()))),
        engine(OrExit(Engine::Start(model, &cache, options))) {
    for (int user = 0; user < shape.users; ++user) {
      requests.push_back(bench::MakeRequest(DefaultWeights(), 1, user, 1024, shape.candidates));
      Ask(user);
      OrExit(cache.Flush());
    }
  }

  void Ask(size_t user) { OrExit(engine.Submit(requests[user]).answer.get()); }

  // Request i is that of `user(i)`, or by default of each user in turn.
  bench::LoadResult Send(bench::OfferedLoad load,
                         const std::function<size_t(size_t)>& user = std::identity()) {
    load.make = [&](size_t index) { return requests[user(index) % requests.size()]; };
    load.seed += ++loads_;
    return OrExit(bench::SendLoad(engine, load));
  }

  const bench::PacedMachine machine;
  const Options options;
  const Model model;
  KvCache cache;
  Engine engine;
  std::vector<Request> requests;

 private:
  static const Weights& DefaultWeights() {
    static const Weights weights = OrExit(RandomWeights(DefaultModelConfig(), 1));
    return weights;
  }

  std::atomic<uint64_t> loads_ = 0;
};

// The requests a second that a GPU computes in full batches, and that its bus loads.
double DeviceRate(const PacedCosts& costs) {
  return 32 / (costs.pass_seconds + 8192 * costs.candidate_seconds);
}
double BusRate(const PacedCosts& costs) {
  return costs.bus_bytes_per_second / PacedRig::kUserBytes;
}

double ProcessMicroseconds() { return 1e6 * static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

// Gives the whole process's CPU time for each of the `requests` that `work` serves.
template <typename Work>
double CpuMicroseconds(size_t requests, Work work) {
  const double start = ProcessMicroseconds();
  work();
  return (ProcessMicroseconds() - start) / requests;
}

// The p99 of 1,000 gpu hits a second. Beside them, or in the baseline not, host hits keep the bus
// 30% busy. Those arrive in bursts of so many.
void HitsBesideHostHits(benchmark::State& state, Restore restore) {
  constexpr size_t kRegulars = 4;
  constexpr size_t kOthers = 40;
  constexpr double kSeconds = 2;
  const auto burst = static_cast<size_t>(state.range(0));
  PacedRig rig({kRegulars + kOthers, /*gpu_users=*/28, /*has_host_tier=*/true, restore});
  const auto p99 = [&] {
    const bench::OfferedLoad hits = {.requests = static_cast<size_t>(1000 * kSeconds),
                                     .rate = 1000};
    return bench::Summarize(rig.Send(hits, [](size_t i) { return i % kRegulars; }).Answered())
        .p99_ms;
  };
  size_t others_sent = 0;
  ReportRatios(state, 5, "p99_ms", [&] {
    for (size_t user = 0; user < kRegulars; ++user) rig.Ask(user);
    const double alone = p99();
    const double rate = 0.3 * BusRate({});
    std::jthread others([&] {
      rig.Send({.requests = static_cast<size_t>(rate * kSeconds), .rate = rate, .burst = burst},
               [&](size_t) { return kRegulars + others_sent++ % kOthers; });
    });
    return std::pair(p99(), alone);
  });
}
BENCHMARK_CAPTURE(HitsBesideHostHits, load, Restore::kLoad)
    ->Name("paced/hits_beside_host_hits/load")
    ->ArgName("burst")
    ->Arg(1)
    ->Arg(10)
    ->Apply(Once);
BENCHMARK_CAPTURE(HitsBesideHostHits, automatic, Restore::kAuto)
    ->Name("paced/hits_beside_host_hits/auto")
    ->ArgName("burst")
    ->Arg(1)
    ->Arg(10)
    ->Apply(Once);

// The share of the time in which the GPU computes, with so many gpu hits always unanswered.
void BusyShare(benchmark::State& state) {
  PacedRig rig({/*users=*/64, /*gpu_users=*/72});
  std::vector<double> rates;
  ReportRatios(state, 5, "busy_s", [&] {
    const double before = rig.machine.Counts().busy_seconds;
    const bench::LoadResult result =
        rig.Send({.requests = 8000, .clients = static_cast<size_t>(state.range(0))});
    rates.push_back(8000 / result.seconds);
    return std::pair(rig.machine.Counts().busy_seconds - before, result.seconds);
  });
  state.counters["per_s"] = bench::Median(rates);
}
BENCHMARK(BusyShare)->Name("paced/busy_share")->ArgName("clients")->Arg(64)->Arg(256)->Apply(Once);

// Throughput with every hit from the host, against the slower of the bus and the device.
void HostHits(benchmark::State& state, Restore restore) {
  constexpr size_t kRequests = 800;
  PacedRig rig({/*users=*/44, /*gpu_users=*/24, /*has_host_tier=*/true, restore});
  const TokenCounts before = rig.cache.Stats().tokens;
  ReportRatios(state, 5, "per_s", [&] {
    OrExit(rig.cache.Evict(Tier::kGpu));
    return std::pair(kRequests / rig.Send({.requests = kRequests, .clients = 16}).seconds,
                     std::min(BusRate({}), DeviceRate({})));
  });
  const TokenCounts after = rig.cache.Stats().tokens;
  const auto share = [&](uint64_t TokenCounts::*source) {
    return static_cast<double>(after.*source - before.*source) / (5 * kRequests * 2048);
  };
  state.counters["gpu_share"] = share(&TokenCounts::gpu);
  state.counters["host_share"] = share(&TokenCounts::cpu);
}
BENCHMARK_CAPTURE(HostHits, load, Restore::kLoad)->Name("paced/host_hits/load")->Apply(Once);
BENCHMARK_CAPTURE(HostHits, automatic, Restore::kAuto)->Name("paced/host_hits/auto")->Apply(Once);

// The copies that one history takes to the host and back: in new pools, and after they have been
// refilled in a random order.
void Descriptors(benchmark::State& state) {
  constexpr int kUsers = 16;
  PacedRig rig({kUsers, /*gpu_users=*/8, /*has_host_tier=*/true, Restore::kLoad});
  const auto upload = [&](int histories, const std::function<size_t(size_t)>& user) {
    const uint64_t descriptors = rig.machine.Counts().upload_descriptors;
    const uint64_t tokens = rig.cache.Stats().tokens.cpu;
    rig.Send({.requests = static_cast<size_t>(histories), .clients = 4}, user);
    return static_cast<double>(rig.machine.Counts().upload_descriptors - descriptors) /
           (static_cast<double>(rig.cache.Stats().tokens.cpu - tokens) / 2048);
  };
  for (auto _ : state) {
    state.counters["download"] = 1.0 * rig.machine.Counts().download_descriptors / kUsers;
    OrExit(rig.cache.Evict(Tier::kGpu));
    state.counters["upload"] = upload(8, std::identity());
    std::mt19937_64 random(1);
    state.counters["upload_after_churn"] = upload(400, [&](size_t) { return random(); });
  }
}
BENCHMARK(Descriptors)->Name("paced/descriptors")->Apply(Once);

// A lone request from a tier, against the same request through an engine without a cache.
void LoneHit(benchmark::State& state, bool from_host) {
  PacedRig rig({/*users=*/1, /*gpu_users=*/4, /*has_host_tier=*/true});
  Engine uncached = OrExit(Engine::Start(rig.model, nullptr, rig.options));
  const auto hit = [&] {
    if (from_host) OrExit(rig.cache.Evict(Tier::kGpu));
    return Milliseconds([&] { rig.Ask(0); });
  };
  Compare(state, {.rounds = 500}, hit, [&] {
    return Milliseconds([&] { OrExit(uncached.Submit(rig.requests[0]).answer.get()); });
  });
}
BENCHMARK_CAPTURE(LoneHit, gpu, false)->Name("paced/lone_hit/gpu")->Apply(Once);
BENCHMARK_CAPTURE(LoneHit, host, true)->Name("paced/lone_hit/host")->Apply(Once);

// CPU time for a gpu hit with 4,000 unanswered, against that with 64. It leaves out the time in
// which the queue fills and drains.
void QueueDepth(benchmark::State& state) {
  constexpr size_t kRequests = 12'000;
  PacedRig rig({/*users=*/64, /*gpu_users=*/72});
  const auto cpu_us = [&](size_t clients) {
    double microseconds = 0;
    const auto mark = [&](size_t index, const Answer& /*answer*/) {
      if (index == clients) microseconds -= ProcessMicroseconds();
      if (index == clients + kRequests) microseconds += ProcessMicroseconds();
    };
    rig.Send({.requests = kRequests + 2 * clients, .clients = clients, .inspect = mark});
    return microseconds / kRequests;
  };
  ReportRatios(state, 5, "cpu_us", [&] {
    const double shallow = cpu_us(64);
    return std::pair(cpu_us(4000), shallow);
  });
}
BENCHMARK(QueueDepth)->Name("paced/queue_depth")->Apply(Once);

// CPU time for a gpu hit of one candidate, with so many unanswered, against a direct call with a
// batch of so many.
void EngineOverhead(benchmark::State& state) {
  const auto clients = static_cast<size_t>(state.range(0));
  const auto batch = static_cast<size_t>(state.range(1));
  PacedRig rig({.users = 64, .gpu_users = 72, .candidates = 1});
  const auto requests_for = [](size_t together) { return 256 * std::min<size_t>(together, 32); };
  const auto directly = [&] {
    for (size_t first = 0; first < requests_for(batch); first += batch) {
      // The engine's caller makes its requests too.
      const auto some = std::span(rig.requests).subspan(first % rig.requests.size(), batch);
      OrExit(rig.model.forward_with_kvcache(std::vector(some.begin(), some.end()), rig.cache));
    }
  };
  const auto queued = [&] { rig.Send({.requests = requests_for(clients), .clients = clients}); };
  ReportRatios(state, 15, "cpu_us", [&] {
    const double direct = CpuMicroseconds(requests_for(batch), directly);
    return std::pair(CpuMicroseconds(requests_for(clients), queued), direct);
  });
}
BENCHMARK(EngineOverhead)
    ->Name("paced/engine_overhead")
    ->ArgNames({"clients", "batch"})
    ->Args({1, 1})
    ->Args({64, 1})
    ->Args({64, 64})
    ->Apply(Once);

// Eight GPUs under the real queue, in simulated time. The argument is the microseconds for which a
// request keeps all others from the cache; paced/cache_hit measures that.
void EightSimulatedGpus(benchmark::State& state) {
  const PacedCosts paced;
  bench::MachineCosts costs = {.fixed_seconds = paced.pass_seconds,
                               .hit_seconds = paced.pass_seconds + 256 * paced.candidate_seconds,
                               .history_seconds = 2048 * paced.history_seconds,
                               .load_seconds = 1 / BusRate(paced),
                               .batch_tokens = 8192,
                               .on_gpus = true,
                               .stage_seconds = 1e-6 * static_cast<double>(state.range(0)),
                               .prepare_seconds = 10e-6,
                               .commit_seconds = 10e-6};
  const auto serve = [&](size_t gpus, double load) {
    costs.devices = gpus;
    const int count = 20'000 * static_cast<int>(gpus);
    const double rate = load * static_cast<double>(gpus) * DeviceRate(paced);
    bench::SimulatedRun run = SimulateEngine(costs, bench::PoissonRequests(count, rate, gpus));
    if (!run.faults.empty()) OrExit(Unavailable("%s", run.faults.front()));
    std::erase_if(run.requests, [](const auto& request) { return request.dropped.has_value(); });
    return run;
  };
  const auto rate = [](const bench::SimulatedRun& run) {
    return run.requests.size() / run.seconds;
  };
  for (auto _ : state) {
    const bench::SimulatedRun even = serve(8, 0.8);
    const auto moved = [](const auto& request) { return request.device != request.home; };
    state.counters["moved_share"] =
        1.0 * std::ranges::count_if(even.requests, moved) / even.requests.size();
    const double eight = state.counters["per_s"] = rate(serve(8, 1.2));
    const double one = state.counters["baseline_per_s"] = rate(serve(1, 1.2));
    state.counters["ratio"] = eight / one;
  }
}
BENCHMARK(EightSimulatedGpus)
    ->Name("paced/eight_gpus/simulated")
    ->ArgName("lock_us")
    ->Arg(10)
    ->Apply(Once);

// Eight GPUs under the real engine and cache. They are slowed, since the host's cores are few, so
// the host's own time counts for that much less.
void EightSlowedGpus(benchmark::State& state) {
  const PacedCosts costs = PacedCosts().Slowed(16);
  PacedRig one({.users = 64, .gpu_users = 128, .costs = costs});
  PacedRig eight({.users = 512, .gpu_users = 128, .gpus = 8, .costs = costs});
  std::mt19937_64 random(1);
  const auto anyone = [&](size_t) { return random(); };
  constexpr size_t kAtPartLoad = 12'000;
  eight.Send({.requests = kAtPartLoad, .rate = 0.8 * 8 * DeviceRate(costs)}, anyone);
  state.counters["moved_share"] =
      1.0 * eight.cache.Stats().peer_blocks / PacedRig::kBlocks / kAtPartLoad;
  const auto rate = [&](PacedRig& rig, size_t gpus) {
    return 1600.0 * gpus /
           rig.Send({.requests = 1600 * gpus, .clients = 96 * gpus}, anyone).seconds;
  };
  ReportRatios(state, 3, "per_s", [&] { return std::pair(rate(eight, 8), rate(one, 1)); });
}
BENCHMARK(EightSlowedGpus)->Name("paced/eight_gpus/slowed")->Apply(Once);

}  // namespace
}  // namespace reckv::micro
