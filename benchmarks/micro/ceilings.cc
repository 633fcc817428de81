// What the machine can do at best, to hold the other suites against.
#include <cstring>
#include <string>

#include "base/machine.h"
#include "base/simd_targets.h"
#include "base/units.h"
#include "benchmarks/micro/setup.h"
#include "storage/arena.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "benchmarks/micro/ceilings.cc"
#include <hwy/foreach_target.h>  // Compiles the rest of this file once for each target.

#include "hstu/backend/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace reckv::cpu::HWY_NAMESPACE {

void FmaCeiling(benchmark::State& state) {
  constexpr int kChains = 12;  // More than any processor's latency times its pipes.
  constexpr int kSteps = 1 << 16;
  float seed = 0.5F;
  for ([[maybe_unused]] auto iteration : state) {
    benchmark::DoNotOptimize(seed);
    const Vector half = hn::Set(kFloats, seed);
    Vector chains[kChains];
    RECKV_UNROLL
    for (int i = 0; i < kChains; ++i) chains[i] = hn::Iota(kFloats, i);
    for (int step = 0; step < kSteps; ++step) {
      RECKV_UNROLL
      for (Vector& chain : chains) chain = hn::MulAdd(chain, half, half);
    }
    Vector sum = half;
    RECKV_UNROLL
    for (const Vector& chain : chains) sum = hn::Add(sum, chain);
    benchmark::DoNotOptimize(hn::GetLane(hn::SumOfLanes(kFloats, sum)));
  }
  micro::ReportFlops(state, 2.0 * kLanes * kChains * kSteps);
}

}  // namespace reckv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

namespace reckv::cpu::HWY_NAMESPACE {

void RegisterFmaCeiling() {
  if ((hwy::SupportedTargets() & HWY_TARGET) == 0 || kLanes == 1) return;
  const std::string name = std::string("ceiling/fma/") + hwy::TargetName(HWY_TARGET);
  benchmark::RegisterBenchmark(name.c_str(), FmaCeiling)
      ->Threads(1)
      ->Threads(UsableCores())
      ->UseRealTime();
}

}  // namespace reckv::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace reckv::cpu {
namespace {

// Copies blocks of the default model between two buffers that no cache can hold.
void MemcpyCeiling(benchmark::State& state) {
  constexpr size_t kBufferBytes = 256 * kMiB;
  const Arena from = micro::OrExit(Arena::Map(kBufferBytes));
  const Arena to = micro::OrExit(Arena::Map(kBufferBytes));
  const size_t piece_bytes = state.range(0) * kKiB;
  size_t offset = 0;
  for ([[maybe_unused]] auto iteration : state) {
    std::memcpy(to.data() + offset, from.data() + offset, piece_bytes);
    benchmark::ClobberMemory();
    offset = (offset + piece_bytes) % kBufferBytes;
  }
  state.SetBytesProcessed(state.iterations() * static_cast<int64_t>(piece_bytes));
}

const bool kRegistered = [] {
  for (const auto add : std::initializer_list<void (*)()>{RECKV_EACH_TARGET(RegisterFmaCeiling)}) {
    if (add != nullptr) add();
  }
  benchmark::RegisterBenchmark("ceiling/memcpy", MemcpyCeiling)
      ->ArgName("KiB")
      ->Arg(128)
      ->Arg(64 * 1024)
      ->UseRealTime();
  return true;
}();

}  // namespace
}  // namespace reckv::cpu
#endif
