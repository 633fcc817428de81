#include "hstu/cpu/kernels.h"

#include <utility>
#include <vector>

#include "hstu/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "hstu/cpu/kernels.cc"
#include <hwy/foreach_target.h>  // Compiles the rest of this file once for each target.

#include "hstu/cpu/attention-inl.h"
#include "hstu/cpu/linear-inl.h"
#include "hstu/cpu/rows-inl.h"

namespace reckv::cpu::HWY_NAMESPACE {

// Outside HWY_BEFORE_NAMESPACE, so that it runs on any processor.
const Kernels* KernelsIfSupported() {
  static const Kernels kernels = {.target = hwy::TargetName(HWY_TARGET),
                                  .panel_columns = kPanelColumns,
                                  .linear = Linear,
                                  .attend = Attend,
                                  .layer_norm = LayerNorm,
                                  .add_scaled = AddScaled,
                                  .dot = Dot};
  constexpr bool kPlainCode = HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128;
  return kPlainCode || (hwy::SupportedTargets() & HWY_TARGET) != 0 ? &kernels : nullptr;
}

}  // namespace reckv::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace reckv::cpu {

std::span<const Kernels* const> SupportedKernels() {
  static const std::vector<const Kernels*> supported = [] {
    std::vector<const Kernels*> found;
    for (const auto get :
         std::initializer_list<const Kernels* (*)()>{RECKV_EACH_TARGET(KernelsIfSupported)}) {
      if (const Kernels* kernels = get != nullptr ? get() : nullptr) found.push_back(kernels);
    }
    return found;
  }();
  return supported;
}

}  // namespace reckv::cpu
#endif
