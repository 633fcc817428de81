#include "hstu/cpu/kernels.h"

#include "base/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "hstu/cpu/kernels.cc"
#include <hwy/foreach_target.h>  // Compiles the rest of this file once for each target.

#include "hstu/cpu/attention-inl.h"
#include "hstu/cpu/linear-inl.h"
#include "hstu/cpu/rows-inl.h"

namespace reckv::cpu::HWY_NAMESPACE {

const Kernels* KernelsIfSupported() {
  static const Kernels kernels = {.target = hwy::TargetName(HWY_TARGET),
                                  .panel_columns = kPanelColumns,
                                  .linear = Linear,
                                  .attend = Attend,
                                  .layer_norm = LayerNorm,
                                  .add_scaled = AddScaled,
                                  .dot = Dot};
  return RECKV_TARGET_IS_SUPPORTED ? &kernels : nullptr;
}

}  // namespace reckv::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace reckv::cpu {

std::span<const Kernels* const> SupportedKernels() {
  static const auto supported = SupportedTables<Kernels>({RECKV_EACH_TARGET(KernelsIfSupported)});
  return supported;
}

}  // namespace reckv::cpu
#endif
