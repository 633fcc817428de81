// Whether loads can use many cores: what the control thread spends, and what a second worker adds.
#include <ctime>
#include <fstream>
#include <functional>
#include <string>
#include <thread>

#include "benchmarks/micro/cache_rig.h"
#include "benchmarks/micro/compare.h"
#include "benchmarks/micro/instant_disk.h"
#include "device/cpu/codec_kernels.h"
#include "runtime/cache_core.h"

namespace reckv::micro {
namespace {

// The default model's blocks, 512 MiB in all: far more than a processor's caches hold.
constexpr int64_t kPathLayerBytes = 128 * kKiB;
constexpr int kPathBlocks = 512;

// The CPU time of the open cache's control thread so far.
double ControlThreadMs() {
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string name;
    std::ifstream(task.path() / "comm") >> name;
    if (name != "reckv-control") continue;
    uint64_t nanoseconds = 0;
    std::ifstream(task.path() / "schedstat") >> nanoseconds;
    Require(nanoseconds > 0, "this kernel gives no CPU time in /proc/self/task/*/schedstat");
    return static_cast<double>(nanoseconds) / 1e6;
  }
  Require(false, "no thread is named reckv-control");
  return 0;
}

double ProcessMs() { return 1e3 * static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

// Histories of 2,048 tokens, one at a time. The evictions between them count too, since the kernel
// may book a running thread's time a tick late.
void ControlCpu(benchmark::State& state, uint64_t TokenCounts::*tier) {
  constexpr int kUsers = kPathBlocks / kHistoryBlocks;
  const cli::TemporaryFolder folder = DiskFolder();
  KvCache cache = OrExit(KvCache::Open(OptionsToHold(folder, kPathBlocks, kPathLayerBytes),
                                       LayoutOf(kPathLayerBytes)));
  FillPool(cache);
  for (UserId user = 0; user < kUsers; ++user) Serve(cache, user, TokensOf(user));
  OrExit(cache.Flush());

  const double control_ms = ControlThreadMs();
  const double process_ms = ProcessMs();
  for (auto _ : state) {
    OrExit(cache.Evict(Tier::kGpu));
    if (tier == &TokenCounts::ssd) OrExit(cache.Evict(Tier::kCpu));
    for (UserId user = 0; user < kUsers; ++user) Hit(cache, tier, user, TokensOf(user));
  }
  const double gib = ToGiB(state.iterations() * kPathBlocks * 8 * kPathLayerBytes);
  state.counters["control_ms_per_gib"] = (ControlThreadMs() - control_ms) / gib;
  state.counters["process_ms_per_gib"] = (ProcessMs() - process_ms) / gib;
}
void EightGiB(benchmark::internal::Benchmark* suite) {
  suite->Iterations(16)->UseRealTime()->Unit(benchmark::kMillisecond);
}
BENCHMARK_CAPTURE(ControlCpu, ssd, &TokenCounts::ssd)
    ->Name("runtime/control_cpu/ssd")
    ->Apply(EightGiB);
BENCHMARK_CAPTURE(ControlCpu, host, &TokenCounts::cpu)
    ->Name("runtime/control_cpu/host")
    ->Apply(EightGiB);

// One long history on an instant disk.
class InstantLoad {
 public:
  InstantLoad(int workers, OffloadCodec codec) : cache_(StoreAndReopen(workers, codec)) {
    // These really read. Evicting a whole tier frees its pages in the same order every time, so
    // each load after the second finds its blocks' bytes in the pages that it is given.
    Load();
    Load();
  }

  double SampleMs() {
    const uint64_t before = real_requests_;
    const double ms = Load();
    Require(real_requests_ == before, "a timed load used the real disk: host pages changed order");
    return ms;
  }

 private:
  KvCache StoreAndReopen(int workers, OffloadCodec codec) {
    Options options = OptionsToHold(folder_, kPathBlocks, kPathLayerBytes);
    options.transfer_threads = workers;
    options.offload_codec = codec;
    const KvLayout layout = LayoutOf(kPathLayerBytes);
    {
      KvCache writer = OrExit(KvCache::Open(options, layout));
      FillPool(writer);
      Serve(writer, 0, tokens_);
      OrExit(writer.Flush());
    }
    Platform platform = OrExit(Platform::For(options));
    platform.open_io_engine = [this](const IoEngineSetup& setup) -> std::unique_ptr<IoEngine> {
      return std::make_unique<InstantDisk>(setup, real_requests_);
    };
    return OrExit(CacheCore::Open(options, layout, std::move(platform)));
  }

  double Load() {
    EvictFromMemory(cache_);
    return Milliseconds([&] { Hit(cache_, &TokenCounts::ssd, 0, tokens_); });
  }

  const cli::TemporaryFolder folder_ = DiskFolder();
  const std::vector<uint64_t> tokens_ = TokensOf(0, kPathBlocks);
  std::atomic<uint64_t> real_requests_ = 0;
  KvCache cache_;
};

// Verifying and copying alone. The ratio is one worker's time over that of two. A plain copy may be
// limited by memory, as `bare_threads` shows, while decoding is limited by the cores.
void TwoWorkers(benchmark::State& state, OffloadCodec codec) {
  InstantLoad one(1, codec);
  InstantLoad two(2, codec);
  Compare(
      state, {31}, [&] { return one.SampleMs(); }, [&] { return two.SampleMs(); });
}
BENCHMARK_CAPTURE(TwoWorkers, none, OffloadCodec::kNone)
    ->Name("runtime/two_workers/none")
    ->Apply(Once);
BENCHMARK_CAPTURE(TwoWorkers, int4, OffloadCodec::kInt4)
    ->Name("runtime/two_workers/int4")
    ->Apply(Once);

// The same checksums and copies on one thread and on two, with no cache around them.
void BareThreads(benchmark::State& state) {
  constexpr size_t kLayers = size_t{8} * kPathBlocks;
  const Arena from = OrExit(Arena::Map(kLayers * kPathLayerBytes));
  const Arena to = OrExit(Arena::Map(kLayers * kPathLayerBytes));
  const auto sample_ms = [&](size_t threads) {
    return Milliseconds([&] {
      std::vector<std::jthread> running;
      for (size_t first = 0; first < threads; ++first) {
        running.emplace_back([&, first] {
          for (size_t layer = first; layer < kLayers; layer += threads) {
            const size_t offset = layer * kPathLayerBytes;
            benchmark::DoNotOptimize(Hash64(from.bytes().subspan(offset, kPathLayerBytes), layer));
            cpu::SupportedCodecKernels().front()->copy(from.data() + offset, kPathLayerBytes,
                                                       to.data() + offset);
          }
        });
      }
    });
  };
  Compare(state, {31}, std::bind_front(sample_ms, 1), std::bind_front(sample_ms, 2));
}
BENCHMARK(BareThreads)->Name("runtime/two_workers/bare_threads")->Apply(Once);

}  // namespace
}  // namespace reckv::micro
