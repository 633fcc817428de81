#include "hstu/backend/cpu/kernels.h"

#include <algorithm>

#include "base/simd_targets.h"
#include "hstu/backend/cpu/processor.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "hstu/backend/cpu/kernels.cc"
#include <hwy/foreach_target.h>  // Compiles the rest of this file once for each target.

#include "hstu/backend/cpu/attention_fp32-inl.h"
#include "hstu/backend/cpu/attention_int16-inl.h"
#include "hstu/backend/cpu/linear-inl.h"
#include "hstu/backend/cpu/rows-inl.h"

namespace reckv::cpu::HWY_NAMESPACE {

template <CpuMath kMath>
const Kernels* KernelsIfSupported() {
  static const Kernels kernels = {.target = hwy::TargetName(HWY_TARGET),
                                  .math = kMath,
                                  .panel_columns = kPanelColumns,
                                  .linear = Linear<kMath>,
                                  .attend = kMath == CpuMath::kInt16 ? AttendInt16 : AttendFp32,
                                  .layer_norm = LayerNorm,
                                  .quantize = Quantize,
                                  .add_scaled = AddScaled,
                                  .dot = Dot};
  return RECKV_TARGET_IS_SUPPORTED ? &kernels : nullptr;
}

}  // namespace reckv::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace reckv::cpu {

std::span<const Kernels* const> SupportedKernels(CpuMath math) {
  static const auto fp32 =
      SupportedTables<Kernels>({RECKV_EACH_TARGET(KernelsIfSupported<CpuMath::kFp32>)});
  static const auto int16 =
      SupportedTables<Kernels>({RECKV_EACH_TARGET(KernelsIfSupported<CpuMath::kInt16>)});
  return math == CpuMath::kInt16 ? int16 : fp32;
}

const Kernels& InFp32(const Kernels& kernels) {
  const std::span<const Kernels* const> all = SupportedKernels(kernels.math);
  return *SupportedKernels(CpuMath::kFp32)[std::ranges::find(all, &kernels) - all.begin()];
}

}  // namespace reckv::cpu
#endif
