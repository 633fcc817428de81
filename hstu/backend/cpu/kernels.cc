#include "hstu/backend/cpu/kernels.h"

#include <algorithm>
#include <string_view>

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

template <CpuMath kMath, const Surveyor* kSurveys = nullptr>
const Kernels* KernelsIfSupported() {
  static const Kernels kernels = {
      .target = hwy::TargetName(HWY_TARGET),
      .math = kMath,
      .panel_columns = kPanelColumns,
      .surveyor = kSurveys,
      .linear = Linear<kMath>,
      .attend = kMath == CpuMath::kInt16 ? AttendInt16<kSurveys> : AttendFp32,
      .layer_norm = LayerNorm,
      .quantize = Quantize,
      .add_scaled = AddScaled,
      .dot = Dot};
  return RECKV_TARGET_IS_SUPPORTED ? &kernels : nullptr;
}

#if HWY_TARGET == HWY_AVX3
const Kernels* TradingKernelsIfSupported() {
  return HasVnni() ? KernelsIfSupported<CpuMath::kInt16, &kSurveyor>() : nullptr;
}
#endif

}  // namespace reckv::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace reckv::cpu {

std::span<const Kernels* const> SupportedKernels(CpuMath math) {
  static const auto fp32 =
      SupportedTables<Kernels>({RECKV_EACH_TARGET(KernelsIfSupported<CpuMath::kFp32>)});
  static const auto int16 = [] {
    const Kernels* (*const trading)() = HWY_CHOOSE_AVX3(TradingKernelsIfSupported);
    return SupportedTables<Kernels>({TradingIsFaster() ? trading : nullptr,
                                     RECKV_EACH_TARGET(KernelsIfSupported<CpuMath::kInt16>),
                                     TradingIsFaster() ? nullptr : trading});
  }();
  return math == CpuMath::kInt16 ? int16 : fp32;
}

const Kernels& InFp32(const Kernels& kernels) {
  return **std::ranges::find(SupportedKernels(CpuMath::kFp32), std::string_view(kernels.target),
                             &Kernels::target);
}

}  // namespace reckv::cpu
#endif
