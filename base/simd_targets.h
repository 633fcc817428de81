// The SIMD targets that RecKV compiles for. Include this before any header of Highway's.
#pragma once

#include <initializer_list>
#include <vector>

// Tiles are arrays of vectors, which the targets of unknown width (SVE, RVV) cannot hold; Arm runs
// NEON. SSSE3 would cost build time, for processors that no one serves a model on.
#define HWY_DISABLED_TARGETS \
  (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV | HWY_SSSE3 | HWY_AVX3_DL)

// A list of each target's `function`, best first, with null for the targets that are not compiled.
#define RECKV_EACH_TARGET(function)                                                \
  HWY_CHOOSE_AVX3(function), HWY_CHOOSE_AVX2(function), HWY_CHOOSE_SSE4(function), \
      HWY_CHOOSE_NEON(function), HWY_CHOOSE_FALLBACK(function)

// Whether this processor runs the target being compiled. Use it outside HWY_BEFORE_NAMESPACE, so
// that the asking itself runs on any processor.
#define RECKV_TARGET_IS_SUPPORTED                          \
  (HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128 || \
   (hwy::SupportedTargets() & HWY_TARGET) != 0)

namespace reckv::cpu {

// Takes RECKV_EACH_TARGET of a function that gives its target's table of kernels, or null if the
// processor cannot run them. Gives the tables that it can run, best first.
template <typename Table>
std::vector<const Table*> SupportedTables(std::initializer_list<const Table* (*)()> getters) {
  std::vector<const Table*> tables;
  for (const auto get : getters) {
    if (const Table* table = get != nullptr ? get() : nullptr) tables.push_back(table);
  }
  return tables;
}

}  // namespace reckv::cpu
