// The least time in which all cores can read some memory: the baseline of work that waits on it.
#pragma once

#include "benchmarks/micro/setup.h"
#include "hstu/backend/cpu/kernels.h"
#include "hstu/backend/cpu/thread_pool.h"
#include "storage/arena.h"

namespace reckv::micro {

inline void ReadMemory(cpu::ThreadPool& pool, const Arena& memory) {
  constexpr int kPieceBytes = 256 * kKiB;
  const cpu::Kernels& kernels = *cpu::SupportedKernels(CpuMath::kFp32).front();
  pool.For(static_cast<int64_t>(memory.size() / kPieceBytes), 1e9, [&](int64_t piece, int) {
    const std::byte* const bytes = memory.data() + piece * kPieceBytes;
    // Both halves at once, since a core reads two streams faster than one.
    benchmark::DoNotOptimize(kernels.dot(DType::kFp32, bytes,
                                         reinterpret_cast<const float*>(bytes + kPieceBytes / 2),
                                         kPieceBytes / 2 / sizeof(float)));
  });
}

}  // namespace reckv::micro
