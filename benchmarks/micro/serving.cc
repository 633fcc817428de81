// The default model under conditions that flexkv_bench keeps out of its samples: write-backs under
// way, and several callers. Each suite alternates the two things that it compares, and reports
// their `ratio`.
#include <thread>

#include "benchmarks/micro/cache_rig.h"
#include "benchmarks/micro/compare.h"
#include "benchmarks/scenarios/requests.h"
#include "hstu/weights/random_weights.h"

namespace reckv::micro {
namespace {

constexpr int kEvents = 1024;
constexpr int kCandidates = 256;

const bench::BenchModel& DefaultModel() {
  static const bench::BenchModel model =
      OrExit(bench::BenchModel::Open({DefaultModelConfig()}, {.device = "cpu"}, /*seed=*/1));
  return model;
}

Request RequestOf(int user, int events, int candidates) {
  return bench::MakeRequest(DefaultModel().shape, 1, user, events, candidates);
}

KvCache Open(const Options& options) {
  return OrExit(KvCache::Open(options, DefaultModel().kv_layout()));
}

TokenCounts Rank(const Request& request, KvCache& cache) {
  return OrExit(DefaultModel().forward_with_kvcache({&request, 1}, cache))[0].tokens;
}

double UncachedMs(const Request& request) {
  return Milliseconds([&] { OrExit(DefaultModel().forward_nokvcache({&request, 1})); });
}

// A new user, timed until its blocks are synced on the SSD, against no cache.
void ColdMiss(benchmark::State& state, OffloadCodec codec) {
  const cli::TemporaryFolder folder = DiskFolder();
  Options options = SsdOptions(folder, 1);
  options.offload_codec = codec;
  KvCache cache = Open(options);
  int user = 0;
  const auto miss = [&] {
    const Request request = RequestOf(user++, kEvents, kCandidates);
    return Milliseconds([&] {
      Rank(request, cache);
      OrExit(cache.Flush());
    });
  };
  Compare(state, {.rounds = 9, .budget_ms = kNoBudget}, miss,
          [&] { return UncachedMs(RequestOf(user, kEvents, kCandidates)); });
}
BENCHMARK_CAPTURE(ColdMiss, none, OffloadCodec::kNone)->Name("serving/cold_miss")->Apply(Once);
BENCHMARK_CAPTURE(ColdMiss, inputs, OffloadCodec::kInputs)->Name("inputs/cold_miss")->Apply(Once);

// The p99 of an SSD hit that starts just after two cold users have committed 128 MiB, against its
// p99 in a quiet cache.
void HitUnderWriteBacks(benchmark::State& state) {
  const cli::TemporaryFolder folder = DiskFolder();
  KvCache cache = Open(SsdOptions(folder, 1));
  FillPool(cache);
  const Request request = RequestOf(0, kEvents, kCandidates);
  Rank(request, cache);
  UserId other = 0;
  const auto hit = [&](int writers) {
    OrExit(cache.Flush());
    EvictFromMemory(cache, request.user);
    for (const UserId last = other + writers; other < last;) Serve(cache, 1, TokensOf(++other));
    return Milliseconds(
        [&] { Require(Rank(request, cache).ssd == 2 * kEvents, "the SSD missed"); });
  };
  Compare(
      state, {60, &bench::Summary::p99_ms, kNoBudget}, [&] { return hit(2); },
      [&] { return hit(0); });
}
BENCHMARK(HitUnderWriteBacks)->Name("serving/hit_under_write_backs")->Apply(Once);

// Four callers serve twelve users who add 16 events a visit. With all tiers on, the gpu and the
// host tier each hold only some of them; the baseline is a gpu tier that holds them all.
void Sustained(benchmark::State& state) {
  constexpr int kCallers = 4;
  constexpr int kUsers = 12;
  const cli::TemporaryFolder folder = DiskFolder();
  Options tiered_options = SsdOptions(folder, 1);
  tiered_options.gpu_cache_gb = 0.125;
  tiered_options.cpu_cache_gb = 0.2;
  tiered_options.restore = Restore::kAuto;
  KvCache tiered = Open(tiered_options);
  KvCache roomy = Open(CpuOptions(0.5, 0));

  int events = 256;
  const auto round = [&](KvCache& cache) {
    return Milliseconds([&] {
      std::vector<std::jthread> callers;
      callers.reserve(kCallers);
      for (int caller = 0; caller < kCallers; ++caller) {
        callers.emplace_back([&, caller] {
          for (int user = caller; user < kUsers; user += kCallers) {
            Rank(RequestOf(user, events, kCandidates), cache);
          }
        });
      }
    });
  };
  round(tiered);
  round(roomy);
  const auto grow_and_serve = [&] {
    events += 16;
    return round(roomy);
  };
  Compare(
      state, {.rounds = 7, .budget_ms = kNoBudget}, [&] { return round(tiered); }, grow_and_serve);
  const TokenCounts tokens = tiered.Stats().tokens;
  state.counters["loaded_share"] = static_cast<double>(tokens.cpu + tokens.ssd) /
                                   static_cast<double>(tokens.gpu + tokens.cpu + tokens.ssd);
}
BENCHMARK(Sustained)->Name("serving/sustained")->Apply(Once);

// Another step holds every page for good, which is the worst that a full pool can do. The history
// is new, or waits in the host tier.
void FullPool(benchmark::State& state, bool cached) {
  KvCache cache = Open(CpuOptions(0.0625, 0.125));
  const Request request = RequestOf(0, kEvents, kCandidates);
  if (cached) Rank(request, cache);
  OrExit(cache.Flush());
  const std::vector<uint64_t> tokens = TokensOf(1);
  const History everything = {1, tokens};
  const Step holder = OrExit(cache.Begin({&everything, 1}));
  constexpr int kRounds = 5;
  const auto full = [&] { return Milliseconds([&] { Rank(request, cache); }); };
  Compare(state, {.rounds = kRounds, .budget_ms = kNoBudget}, full,
          [&] { return UncachedMs(request); });
  Require(cache.Stats().uncached_requests == kRounds, "the pool was not full");
}
BENCHMARK_CAPTURE(FullPool, miss, false)->Name("serving/full_pool_miss")->Apply(Once);
BENCHMARK_CAPTURE(FullPool, hit, true)->Name("serving/full_pool_hit")->Apply(Once);

// A user at the cap adds one event a request, for two whole strides. Reuse does not depend on the
// model's width, so this one is narrow.
void CappedHistory(benchmark::State& state) {
  ModelConfig config = DefaultModelConfig();
  config.hidden_size = config.head_dim = 16;
  const Options options = {.device = "cpu", .cpu_cache_gb = 0, .max_history_len = kEvents};
  const bench::BenchModel model = OrExit(bench::BenchModel::Open({config}, options, /*seed=*/1));
  KvCache cache = OrExit(KvCache::Open(options, model.kv_layout()));
  int events = kEvents;
  for (auto _ : state) {
    const Request request = bench::MakeRequest(model.shape, 1, 0, ++events, 1);
    OrExit(model.forward_with_kvcache({&request, 1}, cache));
  }
  const TokenCounts tokens = cache.Stats().tokens;
  state.counters["ratio"] =
      static_cast<double>(tokens.gpu) / static_cast<double>(tokens.gpu + tokens.computed);
}
BENCHMARK(CappedHistory)
    ->Name("serving/capped_history")
    ->Iterations(kEvents / 4)
    ->Unit(benchmark::kMillisecond);

}  // namespace
}  // namespace reckv::micro
