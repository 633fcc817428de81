// The runtime's own costs for one history of 2,048 tokens: keys, index, leases and copies.
#include <random>

#include "benchmarks/micro/cache_rig.h"
#include "benchmarks/micro/compare.h"
#include "runtime/index/block_keys.h"

namespace reckv::micro {
namespace {

constexpr int kUsers = 1563;  // Just over 100,000 blocks.

// Blocks of 1 KiB: the index is what is timed.
KvCache FullIndex() {
  KvCache cache = OrExit(
      KvCache::Open(CpuOptions(ToGiB(kUsers * kHistoryBlocks * kKiB), 0), LayoutOf(kKiB / 8)));
  for (UserId user = 0; user < kUsers; ++user) Serve(cache, user, TokensOf(user));
  return cache;
}

void HashHistory(benchmark::State& state) {
  const BlockKeys keys("geometry", {.model_version = "version"}, {.page_size = kPageSize});
  const std::vector<uint64_t> tokens = TokensOf(1);
  std::vector<BlockInfo> blocks;
  for (auto _ : state) {
    blocks.clear();
    keys.Append({1, tokens}, blocks);
    benchmark::DoNotOptimize(blocks.data());
  }
}
BENCHMARK(HashHistory)->Name("cache/hash")->Unit(benchmark::kMicrosecond);

// Times `step` alone, for a user drawn anew each time, so that the index is not all in cache.
template <typename Step>
void TimeForUsers(benchmark::State& state, UserId first, UserId last, Step step) {
  KvCache cache = FullIndex();
  std::mt19937_64 random(1);
  for (auto _ : state) {
    const UserId user = std::uniform_int_distribution(first, last)(random);
    const std::vector<uint64_t> tokens = TokensOf(user);
    state.SetIterationTime(Milliseconds([&] { step(cache, History{user, tokens}); }) / 1000);
  }
}

// Hashes, looks up and leases a history, and lets it go again.
void BeginHit(benchmark::State& state) {
  TimeForUsers(state, 0, kUsers - 1, [](KvCache& cache, const History& history) {
    Require(OrExit(cache.Begin({&history, 1})).plan().tokens[0].computed == 0, "a hit missed");
  });
}
BENCHMARK(BeginHit)->Name("cache/begin_hit")->UseManualTime()->Unit(benchmark::kMicrosecond);

// A new user each time: evicts 64 blocks and publishes 64.
void CommitMiss(benchmark::State& state) {
  TimeForUsers(state, kUsers, INT32_MAX, [](KvCache& cache, const History& history) {
    Serve(cache, history.user, history.tokens);
  });
}
BENCHMARK(CommitMiss)
    ->Name("cache/begin_commit_miss")
    ->UseManualTime()
    ->Unit(benchmark::kMicrosecond);

// Between the gpu tier and the host, up or down.
void Copy(benchmark::State& state, Tier evicted) {
  const int64_t layer_bytes = state.range(0) * kKiB;
  const int64_t bytes = kHistoryBlocks * 8 * layer_bytes;
  KvCache cache =
      OrExit(KvCache::Open(CpuOptions(ToGiB(bytes), ToGiB(2 * bytes)), LayoutOf(layer_bytes)));
  const std::vector<uint64_t> tokens = TokensOf(1);
  Serve(cache, 1, tokens);
  for (auto _ : state) {
    state.PauseTiming();
    OrExit(cache.Evict(evicted));
    state.ResumeTiming();
    if (evicted == Tier::kGpu) {
      Hit(cache, &TokenCounts::cpu, 1, tokens);
    } else {
      OrExit(cache.Flush());
    }
  }
  state.SetBytesProcessed(state.iterations() * bytes);
}
BENCHMARK_CAPTURE(Copy, up, Tier::kGpu)->Name("cache/copy_up")->Apply(LayerSizes);
BENCHMARK_CAPTURE(Copy, down, Tier::kCpu)->Name("cache/copy_down")->Apply(LayerSizes);

}  // namespace
}  // namespace reckv::micro
