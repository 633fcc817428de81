// What former names and retired versions cost the cache.
#include <atomic>
#include <thread>

#include "benchmarks/micro/cache_rig.h"
#include "benchmarks/micro/compare.h"

namespace reckv::micro {
namespace {

// Begins and drops a step of 2,048 tokens, in a cache that has recovered other blocks from its SSD.
void BeginWithFormerName(benchmark::State& state) {
  const cli::TemporaryFolder folder = DiskFolder();
  const Options options = OptionsToHold(folder, 4 * kHistoryBlocks, kTinyLayerBytes);
  const auto open_with_a_user = [&] {
    KvCache cache = OrExit(KvCache::Open(options, LayoutOf(kTinyLayerBytes)));
    Serve(cache, 1, TokensOf(1));
    OrExit(cache.Flush());
    return cache;
  };
  open_with_a_user();
  KvCache cache = open_with_a_user();
  const UserId user = state.range(0) != 0 ? 1 : 2;
  const std::vector<uint64_t> tokens = TokensOf(user);
  History history = {user, tokens};
  if (state.range(1) != 0) history.former = [&] { return FormerName{"former", tokens}; };
  for (auto _ : state) OrExit(cache.Begin({&history, 1}));
}
BENCHMARK(BeginWithFormerName)
    ->Name("versions/begin")
    ->ArgNames({"hit", "former"})
    ->ArgsProduct({{1, 0}, {0, 1}})
    ->Unit(benchmark::kMicrosecond);

// Retires a million blocks, while another thread keeps hitting those of the next version.
void RetireMillion(benchmark::State& state) {
  constexpr int kRetiredUsers = (1 << 20) / kHistoryBlocks;
  KvLayout layout = {1, 1, 1, DType::kBf16, "old"};
  const int64_t bytes = int64_t{kRetiredUsers + 1} * kHistoryBlocks * kPageSize * 4;
  KvCache old = OrExit(KvCache::Open(CpuOptions(ToGiB(bytes), 0), layout));
  for (UserId user = 0; user < kRetiredUsers; ++user) Serve(old, user, TokensOf(user));
  layout.model_version = "next";
  KvCache next = OrExit(old.Share(layout));
  const std::vector<uint64_t> tokens = TokensOf(0);
  Serve(next, 0, tokens);

  std::atomic<bool> done = false;
  std::vector<double> hits_ms;
  std::thread caller([&] {
    while (!done) {
      hits_ms.push_back(Milliseconds([&] { Hit(next, &TokenCounts::gpu, 0, tokens); }));
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  });
  for (auto _ : state) old.Retire();
  done = true;
  caller.join();
  std::ranges::sort(hits_ms);
  if (!hits_ms.empty()) state.counters["hit_p99_us"] = 1000 * hits_ms[hits_ms.size() * 99 / 100];
}
BENCHMARK(RetireMillion)
    ->Name("versions/retire")
    ->Iterations(50)
    ->UseRealTime()
    ->Unit(benchmark::kMillisecond);

}  // namespace
}  // namespace reckv::micro
