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

// Eight layers of this many bytes in each block. 128 KiB is the default model's.
inline KvLayout LayoutOf(int64_t layer_bytes) {
  return {8, 1, static_cast<int>(layer_bytes / (2 * kPageSize * 2)), DType::kBf16, "microbench"};
}

inline Options CpuOptions(double gpu_gib, double cpu_gib) {
  return {
      .device = "cpu", .gpu_cache_gb = gpu_gib, .cpu_cache_gb = cpu_gib, .restore = Restore::kLoad};
}

// In the working directory, so that the user chooses the disk by where they run the program.
inline cli::TemporaryFolder DiskFolder() {
  return OrExit(cli::TemporaryFolder::Create(std::filesystem::current_path(), "reckv-microbench-"));
}

inline Options SsdOptions(const cli::TemporaryFolder& folder, double ssd_gib) {
  Options options = CpuOptions(0.25, 0.25);
  options.ssd_cache_gb = ssd_gib;
  options.ssd_cache_dir = folder.path();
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

}  // namespace reckv::micro
