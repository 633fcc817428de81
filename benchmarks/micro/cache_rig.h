// A cache with no model above it, for the suites that time the runtime and the disk.
#pragma once

#include <algorithm>
#include <filesystem>
#include <numeric>
#include <random>
#include <vector>

#include "base/units.h"
#include "benchmarks/micro/setup.h"
#include "cli/temporary_folder.h"
#include "reckv/kv_cache.h"

namespace reckv::micro {

inline constexpr int kPageSize = 32;
inline constexpr int kHistoryBlocks = 64;
// A block of such layers takes one sector, so bookkeeping is all that it costs.
inline constexpr int64_t kTinyLayerBytes = 256;

// Eight layers of this many bytes in each block. 128 KiB is the default model's.
inline KvLayout LayoutOf(int64_t layer_bytes) {
  return {8, 1, static_cast<int>(layer_bytes / (2 * kPageSize * 2)), DType::kBf16, "microbench"};
}

// Runs a suite with large layers and with small ones. Its argument is their size in KiB.
inline void LayerSizes(benchmark::internal::Benchmark* suite) {
  suite->ArgName("layer_kib")->Arg(128)->Arg(8)->UseRealTime()->Unit(benchmark::kMillisecond);
}

inline Options CpuOptions(double gpu_gib, double cpu_gib) {
  return {
      .device = "cpu", .gpu_cache_gb = gpu_gib, .cpu_cache_gb = cpu_gib, .restore = Restore::kLoad};
}

// In the working directory, so that the user chooses the disk by where they run the program.
inline cli::TemporaryFolder DiskFolder() {
  return OrExit(cli::TemporaryFolder::Create(std::filesystem::current_path(), "reckv-microbench"));
}

inline Options SsdOptions(const cli::TemporaryFolder& folder, double ssd_gib) {
  Options options = CpuOptions(0.25, 0.25);
  options.ssd_cache_gb = ssd_gib;
  options.ssd_cache_dir = folder.path();
  return options;
}

// Each tier has room for `blocks` blocks of LayoutOf(layer_bytes).
inline Options OptionsToHold(const cli::TemporaryFolder& folder, int64_t blocks,
                             int64_t layer_bytes) {
  const auto image_bytes = RoundUp<int64_t>(8 * layer_bytes + 1, 4 * kKiB);  // With its header.
  Options options = SsdOptions(folder, ToGiB(blocks * image_bytes));
  options.gpu_cache_gb = ToGiB(blocks * 8 * layer_bytes);
  options.cpu_cache_gb = options.ssd_cache_gb;
  return options;
}

// Pages that were never written would all be zeros, which a disk may store and serve faster.
inline void FillPool(KvCache& cache) {
  const Step step = OrExit(cache.Begin({}));
  std::mt19937_64 random(1);
  auto* const words = reinterpret_cast<uint64_t*>(step.pool().data);
  std::generate_n(words, 8 * step.pool().layer_stride_bytes / sizeof(uint64_t), random);
}

inline std::vector<uint64_t> TokensOf(UserId user, int blocks = kHistoryBlocks) {
  std::vector<uint64_t> tokens(static_cast<size_t>(blocks) * kPageSize);
  std::iota(tokens.begin(), tokens.end(), static_cast<uint64_t>(user) << 32);
  return tokens;
}

// One whole step, with no kernels between the waits.
inline TokenCounts Serve(KvCache& cache, UserId user, std::span<const uint64_t> tokens) {
  const History history = {user, tokens};
  Step step = OrExit(cache.Begin({&history, 1}));
  for (int layer = 0; step.plan().loading && layer < 8; ++layer) {
    if (OrExit(step.WaitLayer(layer)).replan) OrExit({StatusCode::kUnavailable, "a load failed"});
  }
  OrExit(step.Commit());
  return step.plan().tokens[0];
}

inline void Require(bool holds, const char* otherwise) {
  if (!holds) OrExit({StatusCode::kUnavailable, otherwise});
}

// Serves a history, every token of which must come from `tier`.
inline void Hit(KvCache& cache, uint64_t TokenCounts::*tier, UserId user,
                std::span<const uint64_t> tokens) {
  Require(Serve(cache, user, tokens).*tier == tokens.size(),
          "a hit did not come from the tier that the suite measures");
}

// Leaves blocks only on the SSD and in the remote tier.
inline void EvictFromMemory(KvCache& cache, std::optional<UserId> user = std::nullopt) {
  OrExit(cache.Evict(Tier::kGpu, user));
  OrExit(cache.Evict(Tier::kCpu, user));
}

// Each iteration times one history's load from `tier`, for users 0 to `users` - 1 in turn.
inline void TimeLoads(benchmark::State& state, KvCache& cache, uint64_t TokenCounts::*tier,
                      int users) {
  UserId user = 0;
  for (auto _ : state) {
    state.PauseTiming();
    EvictFromMemory(cache);
    user = (user + 1) % users;
    const std::vector<uint64_t> tokens = TokensOf(user);
    state.ResumeTiming();
    Hit(cache, tier, user, tokens);
  }
  state.SetBytesProcessed(state.iterations() * kHistoryBlocks *
                          static_cast<int64_t>(cache.Stats().block_bytes.gpu));
}

}  // namespace reckv::micro
