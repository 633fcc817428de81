// The SIMD targets that RecKV compiles for. Include this before any header of Highway's.
#pragma once

// Tiles are arrays of vectors, which the targets of unknown width (SVE, RVV) cannot hold; Arm runs
// NEON. SSSE3 would cost build time, for processors that no one serves a model on.
#define HWY_DISABLED_TARGETS \
  (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV | HWY_SSSE3 | HWY_AVX3_DL)

// A list of each target's `function`, best first, with null for the targets that are not compiled.
#define RECKV_EACH_TARGET(function)                                                \
  HWY_CHOOSE_AVX3(function), HWY_CHOOSE_AVX2(function), HWY_CHOOSE_SSE4(function), \
      HWY_CHOOSE_NEON(function), HWY_CHOOSE_FALLBACK(function)
