// The SSD tier through the public API, and the raw reads that its layout was chosen by.
#include <fcntl.h>
#include <malloc.h>

#include <algorithm>
#include <random>

#include "benchmarks/micro/cache_rig.h"
#include "benchmarks/micro/compare.h"
#include "benchmarks/micro/synthetic_index.h"
#include "storage/arena.h"
#include "storage/io/io_queue.h"

namespace reckv::micro {
namespace {

constexpr uint64_t kFileBytes = kGiB;

// Commits enough blocks to fill a new SSD tier, and flushes them; then as many again. The first
// pass writes into extents that are only reserved, which costs a file system more than overwriting.
void Write(benchmark::State& state) {
  constexpr int kUsers = 16;
  constexpr int kBlocks = kUsers * kHistoryBlocks;
  const cli::TemporaryFolder folder = DiskFolder();
  const int64_t layer_bytes = state.range(0) * kKiB;
  KvCache cache =
      OrExit(KvCache::Open(OptionsToHold(folder, kBlocks, layer_bytes), LayoutOf(layer_bytes)));
  FillPool(cache);
  OrExit(cache.Flush());
  const CacheStats empty = cache.Stats();
  Require(empty.direct_io, "this folder does not take O_DIRECT");
  Require(empty.capacity_blocks.ssd == kBlocks, "one pass would not fill the SSD tier exactly");
  const uint64_t pass_bytes = kBlocks * empty.block_bytes.ssd;

  UserId user = 0;
  for (auto _ : state) {
    for (const char* rate : {"first_bytes_per_second", "overwrite_bytes_per_second"}) {
      const uint64_t before = cache.Stats().ssd_bytes_written;
      const double ms = Milliseconds([&] {
        for (int i = 0; i < kUsers; ++i, ++user) Serve(cache, user, TokensOf(user));
        OrExit(cache.Flush());
      });
      // Flush may also rewrite a few older blocks that have left the SSD but not yet the host tier.
      // The rate leaves those out.
      Require(cache.Stats().ssd_bytes_written - before >= pass_bytes,
              "a pass did not write all of its blocks");
      state.counters[rate] = static_cast<double>(pass_bytes) / ms * 1e3;
    }
  }
  state.counters["writes"] = kBlocks;
  state.counters["write_bytes"] = static_cast<double>(empty.block_bytes.ssd);
}
BENCHMARK(Write)->Name("ssd/write_and_flush")->Apply(LayerSizes)->Iterations(1);

// Read, verified and copied into the pool. The users grew by `growth` blocks at a time, in random
// order. If that is 1, the neighbours of a block on disk are other users'.
void VerifiedRead(benchmark::State& state, int growth) {
  constexpr int kUsers = 12;
  const cli::TemporaryFolder folder = DiskFolder();
  const int64_t layer_bytes = state.range(0) * kKiB;
  Options options = OptionsToHold(folder, int64_t{kUsers} * kHistoryBlocks, layer_bytes);
  options.cpu_cache_gb = 0.25;
  options.prefix_cache_min_tokens = 0;
  KvCache cache = OrExit(KvCache::Open(options, LayoutOf(layer_bytes)));
  FillPool(cache);
  std::vector<UserId> turns(size_t{kUsers} * kHistoryBlocks / growth);
  for (size_t i = 0; i < turns.size(); ++i) turns[i] = static_cast<UserId>(i % kUsers);
  std::ranges::shuffle(turns, std::mt19937(1));
  std::vector<int> blocks(kUsers);
  for (size_t i = 0; i < turns.size(); ++i) {
    Serve(cache, turns[i], TokensOf(turns[i], blocks[turns[i]] += growth));
    if ((i + 1) * growth % 32 == 0) OrExit(cache.Flush());
  }
  TimeLoads(state, cache, &TokenCounts::ssd, kUsers);
}
BENCHMARK_CAPTURE(VerifiedRead, grown, 1)
    ->Name("ssd/verified_read")
    ->Apply(LayerSizes)
    ->Iterations(48);
BENCHMARK_CAPTURE(VerifiedRead, at_once, kHistoryBlocks)
    ->Name("ssd/verified_read/written_at_once")
    ->Apply(LayerSizes)
    ->Iterations(48);

// The bare engine, 64 deep, at random offsets. A layout matters only through the size of its reads:
// one layer of a one-block slot is 128 or 8 KiB; one layer of a whole 8-block extent, like all the
// layers of a slot, is 1024 or 64.
void RawRead(benchmark::State& state) {
  constexpr size_t kDepth = 64;
  const uint64_t read_bytes = state.range(0) * kKiB;
  const cli::TemporaryFolder folder = DiskFolder();
  const Arena memory = OrExit(Arena::Map(kDepth * kMiB));
  std::mt19937_64 random(1);
  std::generate_n(reinterpret_cast<uint64_t*>(memory.data()), memory.size() / 8, random);
  File file = OrExit(File::Open(folder.path() / "data", O_RDWR | O_CREAT));
  Require(file.TryDirectIo(), "this folder does not take O_DIRECT");
  for (uint64_t at = 0; at < kFileBytes; at += memory.size())
    OrExit(file.Write(at, memory.bytes()));

  const IoEngineSetup setup = {OrExit(Doorbell::Create()), {memory.bytes()}};
  IoQueue io(OrExit(OpenIoEngine(IoEngineKind::kAuto, setup)));
  uint64_t reads = 0;
  for (auto _ : state) {
    for (const uint64_t goal = reads + 256 * kMiB / read_bytes; reads < goal || io.pending() > 0;) {
      for (; reads < goal && io.pending() < kDepth; ++reads) {
        io.Add({.fd = file.fd(),
                .offset = random() % (kFileBytes / read_bytes) * read_bytes,
                .bytes = memory.bytes().subspan(reads % kDepth * read_bytes, read_bytes)},
               [](int error) { Require(error == 0, "a read failed"); });
      }
      io.Submit();
      while (!io.Poll()) setup.doorbell->Wait(std::chrono::seconds(1));
    }
  }
  state.SetBytesProcessed(static_cast<int64_t>(reads * read_bytes));
}
BENCHMARK(RawRead)
    ->Name("ssd/raw_read")
    ->ArgName("kib")
    ->ArgsProduct({{8, 64, 128, 1024}})
    ->Iterations(8)
    ->UseRealTime()
    ->Unit(benchmark::kMillisecond);

double HeapBytes() { return static_cast<double>(mallinfo2().uordblks + mallinfo2().hblkhd); }

// The index is not in the page cache.
void Reopen(benchmark::State& state) {
  constexpr uint32_t kBlocks = 1'000'000;
  const cli::TemporaryFolder folder = DiskFolder();
  Options options = SsdOptions(folder, ToGiB(uint64_t{kBlocks} * kSectorBytes));
  options.gpu_cache_gb = options.cpu_cache_gb = ToGiB(kMiB);
  const KvLayout layout = LayoutOf(kTinyLayerBytes);
  const File index = WriteSyntheticIndex(options, layout, kBlocks, kBlocks / kHistoryBlocks);

  for (auto _ : state) {
    posix_fadvise(index.fd(), 0, 0, POSIX_FADV_DONTNEED);
    const double before = HeapBytes();
    const KvCache cache = OrExit(KvCache::Open(options, layout));
    Require(cache.Stats().blocks.ssd == kBlocks, "blocks were lost");
    state.counters["bytes_per_block"] = (HeapBytes() - before) / kBlocks;
  }
}
BENCHMARK(Reopen)
    ->Name("ssd/reopen_million_blocks")
    ->Iterations(2)
    ->UseRealTime()
    ->Unit(benchmark::kMillisecond);

}  // namespace
}  // namespace reckv::micro
