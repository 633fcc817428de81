#include "hstu/backend/cpu/processor.h"

#include <string_view>

#include "hstu/backend/cpu/kernels.h"

namespace reckv::cpu {
namespace {

// Without VNNI a product takes a multiply and an add. That beats one FMA only where two pipes
// multiply integers and a third adds them, which rules out AVX-512 and AMD before Zen 3. Arm's
// widening multiplies do no more at once than its FMA.
bool Int16IsFaster() {
#ifdef __x86_64__
  const std::string_view target = SupportedKernels(CpuMath::kInt16).front()->target;
  if (target == "AVX3") return HasVnni();
  return target == "AVX2" && !__builtin_cpu_is("amdfam15h") && !__builtin_cpu_is("amdfam17h");
#else
  return false;
#endif
}

}  // namespace

bool HasVnni() {
#ifdef __x86_64__
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx512vnni");
#else
  return false;
#endif
}

// Zen 4 and 5 multiply on two of their four pipes. Intel has only two for 512 bits, which do both.
bool TradingIsFaster() {
#ifdef __x86_64__
  return HasVnni() && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

CpuMath ChooseMath(CpuMath wanted, DType dtype) {
  if (wanted != CpuMath::kAuto) return wanted;
  // Rounding K and V to bf16 hides the error of int16. The finer types would show it.
  return dtype == DType::kBf16 && Int16IsFaster() ? CpuMath::kInt16 : CpuMath::kFp32;
}

}  // namespace reckv::cpu
