// The cache alone over paced GPUs, with no model or engine above it. Every figure is modelled.
#include <bit>
#include <ctime>
#include <deque>
#include <future>

#include "benchmarks/micro/cache_rig.h"
#include "benchmarks/micro/compare.h"
#include "benchmarks/paced/paced_gpu.h"

namespace reckv::micro {
namespace {

constexpr double kHistoryGiB = ToGiB(64 * kMiB);

// The default model's.
KvLayout FullLayout() { return {8, 4, 256, DType::kBf16, "microbench", 0, {.width = 1024}}; }

// A step, and the time at which its loads have arrived.
class Load {
 public:
  Load(KvCache& cache, UserId user, size_t gpu, int blocks = kHistoryBlocks)
      : step_(OrExit(cache.Begin(
            std::array{History{user, TokensOf(user, blocks)}},
            {.handles_inputs = true,
             .on_loaded = [this] { arrived_.set_value(std::chrono::steady_clock::now()); },
             .device = gpu}))) {}

  Time Finish() {
    const Time arrived = step_.plan().loading ? arrived_.get_future().get() : Time();
    for (int layer = 0; layer < 8; ++layer) OrExit(step_.WaitLayer(layer));
    OrExit(step_.Commit());
    return arrived;
  }

 private:
  std::promise<Time> arrived_;
  Step step_;
};

void Store(KvCache& cache, UserId user, size_t gpu, int blocks = kHistoryBlocks) {
  Load(cache, user, gpu, blocks).Finish();
  OrExit(cache.Flush());
}

// The copies for 64 blocks, in a pool so large that no copy can span its layers: while it is new,
// and after histories of 32 to 96 blocks have filled it again some 10 and 100 times.
void CopiesByCodec(benchmark::State& state, OffloadCodec codec) {
  constexpr int kUsers = 24;
  const bench::PacedMachine machine(1, {.bus_bytes_per_second = 1e12, .max_pitch_bytes = 2 * kMiB});
  Options options = CpuOptions(8 * kHistoryGiB, 32 * kHistoryGiB);
  options.offload_codec = codec;
  KvCache cache = OrExit(machine.OpenCache(options, FullLayout()));
  const auto blocks_of = [](UserId user) { return static_cast<int>(32 + user * 37 % 65); };
  std::mt19937_64 random(1);
  const auto uploads = [&](int requests) {
    const uint64_t copies = machine.Counts().upload_descriptors;
    const uint64_t tokens = cache.Stats().tokens.cpu;
    for (int i = 0; i < requests; ++i) {
      const auto user = static_cast<UserId>(random() % kUsers);
      Load(cache, user, 0, blocks_of(user)).Finish();
    }
    return 2048.0 * (machine.Counts().upload_descriptors - copies) /
           (cache.Stats().tokens.cpu - tokens);
  };
  for (auto _ : state) {
    for (UserId user = 0; user < kUsers; ++user) Store(cache, user, 0, blocks_of(user));
    state.counters["download"] =
        64.0 * machine.Counts().download_descriptors / cache.Stats().blocks.cpu;
    OrExit(cache.Evict(Tier::kGpu));
    state.counters["upload"] = uploads(6);
    uploads(100);
    state.counters["upload_after_10"] = uploads(40);
    uploads(1000);
    state.counters["upload_after_100"] = uploads(40);
  }
}
BENCHMARK_CAPTURE(CopiesByCodec, none, OffloadCodec::kNone)->Name("paced/copies/none")->Apply(Once);
BENCHMARK_CAPTURE(CopiesByCodec, int8, OffloadCodec::kInt8)->Name("paced/copies/int8")->Apply(Once);
BENCHMARK_CAPTURE(CopiesByCodec, int4, OffloadCodec::kInt4)->Name("paced/copies/int4")->Apply(Once);
BENCHMARK_CAPTURE(CopiesByCodec, inputs, OffloadCodec::kInputs)
    ->Name("paced/copies/inputs")
    ->Apply(Once);
BENCHMARK_CAPTURE(CopiesByCodec, inputs_int4, OffloadCodec::kInputsInt4)
    ->Name("paced/copies/inputs_int4")
    ->Apply(Once);

// Ten host hits begin at once. When the first has arrived, against the last.
void TenHostHits(benchmark::State& state) {
  const bench::PacedMachine machine(1, {});
  KvCache cache =
      OrExit(machine.OpenCache(CpuOptions(11 * kHistoryGiB, 11 * kHistoryGiB), FullLayout()));
  for (UserId user = 0; user < 10; ++user) Store(cache, user, 0);
  ReportRatios(state, 25, "first_ms", [&] {
    OrExit(cache.Evict(Tier::kGpu));
    const Time began = std::chrono::steady_clock::now();
    std::deque<Load> loads;
    for (UserId user = 0; user < 10; ++user) loads.emplace_back(cache, user, 0);
    std::vector<double> ms;
    for (Load& load : loads) ms.push_back(1000 * ToSeconds(load.Finish() - began));
    return std::pair(ms.front(), ms.back());
  });
}
BENCHMARK(TenHostHits)->Name("paced/ten_host_hits")->Apply(Once);

// Host hits a second on eight GPUs, against what their buses carry.
void EightBuses(benchmark::State& state) {
  constexpr int kGpus = 8;
  constexpr int kUsers = 4 * kGpus;  // A pool holds three, so each has gone when it comes again.
  constexpr int kRequests = 2000;
  const bench::PacedCosts costs;
  const bench::PacedMachine machine(kGpus, costs);
  KvCache cache = OrExit(
      machine.OpenCache(CpuOptions(3 * kHistoryGiB, (kUsers + 1) * kHistoryGiB), FullLayout()));
  for (UserId user = 0; user < kUsers; ++user) Store(cache, user, user % kGpus);
  ReportRatios(state, 5, "per_s", [&] {
    OrExit(cache.Evict(Tier::kGpu));
    const std::clock_t start = std::clock();
    const uint64_t polls = machine.Counts().fence_polls;
    const double ms = Milliseconds([&] {
      std::deque<Load> loads;
      for (int i = 0; i < kRequests || !loads.empty(); ++i) {
        if (i < kRequests) loads.emplace_back(cache, i % kUsers, i % kGpus);
        if (i < 2 * kGpus) continue;
        loads.front().Finish();
        loads.pop_front();
      }
    });
    state.counters["cpu_us"] = 1e6 * (std::clock() - start) / CLOCKS_PER_SEC / kRequests;
    state.counters["polls"] = 1.0 * (machine.Counts().fence_polls - polls) / kRequests;
    return std::pair(1000 * kRequests / ms, kGpus * costs.bus_bytes_per_second / (64 * kMiB));
  });
}
BENCHMARK(EightBuses)->Name("paced/eight_buses")->Apply(Once);

// Peek, Begin and Commit for a gpu hit that the host tier has too, among 130,000 blocks on eight
// GPUs. Less cache/hash, this bounds the time for which a hit holds the cache's lock.
void HitOnEightGpus(benchmark::State& state) {
  constexpr int kGpus = 8;
  constexpr int kUsers = 256 * kGpus;
  const bench::PacedMachine machine(kGpus, {});
  constexpr uint64_t kBlocks = uint64_t{kUsers} * kHistoryBlocks;
  KvCache cache = OrExit(machine.OpenCache(
      CpuOptions(ToGiB(kBlocks / kGpus * 8 * kTinyLayerBytes), ToGiB((kBlocks + 1) * 4 * kKiB)),
      LayoutOf(kTinyLayerBytes)));
  for (UserId user = 0; user < kUsers; ++user) Load(cache, user, user % kGpus).Finish();
  OrExit(cache.Flush());
  std::mt19937_64 random(1);
  for (auto _ : state) {
    const auto user = static_cast<UserId>(random() % kUsers);
    const std::vector<uint64_t> tokens = TokensOf(user);
    HistoryKeys keys;
    const History history = {.user = user, .tokens = tokens, .keys = &keys};
    const double ms = Milliseconds([&] {
      const size_t gpu = std::countr_zero(OrExit(cache.Peek(history)).back().gpus);
      Step step = OrExit(cache.Begin({&history, 1}, {.device = gpu}));
      Require(step.plan().tokens[0].gpu == tokens.size(), "a hit missed");
      OrExit(step.Commit());
    });
    state.SetIterationTime(ms / 1000);
  }
}
BENCHMARK(HitOnEightGpus)
    ->Name("paced/cache_hit")
    ->Iterations(50'000)
    ->UseManualTime()
    ->Unit(benchmark::kMicrosecond);

}  // namespace
}  // namespace reckv::micro
