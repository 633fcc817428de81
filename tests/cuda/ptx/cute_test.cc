// The simulator's fragment tables against those of NVIDIA's CuTe, so that they do not rest on our
// reading of the manual. A CuTe layout maps a lane and one of its elements to a place in a matrix.
#include <gtest/gtest.h>

#include <bit>
#include <random>

#include "base/float16.h"
#include "tests/cuda/sim/warp_instructions.h"

// clang-format off
#include <cute/tensor.hpp>
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>
// clang-format on

namespace reckv::sim {
namespace {

void Put(uint32_t* registers, int element, uint16_t bits) {
  registers[element / 2] |= uint32_t{bits} << (element % 2 * 16);
}

// The matrices are column-major: A is M x K, B is N x K, and C is M x N.
template <typename Instruction>
void CheckMma(DType dtype, uint16_t (*narrow)(float)) {
  using Traits = cute::MMA_Traits<Instruction>;
  std::minstd_rand random;
  float a[16 * 16];
  float b[8 * 16];
  for (float& value : a) value = static_cast<float>(random() % 64);
  for (float& value : b) value = static_cast<float>(random() % 64);

  WarpOperands warp = {};
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    for (int i = 0; i < 8; ++i)
      Put(warp.a[lane], i, narrow(a[typename Traits::ALayout()(lane, i)]));
    for (int i = 0; i < 4; ++i)
      Put(warp.b[lane], i, narrow(b[typename Traits::BLayout()(lane, i)]));
  }
  warp.Mma(dtype);
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const int place = typename Traits::CLayout()(lane, i);
      float expected = 0;
      for (int k = 0; k < 16; ++k) expected += a[place % 16 + 16 * k] * b[place / 16 + 8 * k];
      ASSERT_EQ(warp.sums[lane][i], expected) << "lane " << lane << ", element " << i;
    }
  }
}

// These layouts count bits.
template <typename Instruction>
void CheckLoadMatrices(bool transposed) {
  using Traits = cute::Copy_Traits<Instruction>;
  uint16_t rows[kWarpLanes][8];
  WarpOperands warp = {};
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    for (int i = 0; i < 8; ++i) rows[lane][i] = typename Traits::SrcLayout()(lane, 16 * i) / 16;
    warp.rows[lane] = rows[lane];
  }
  warp.LoadMatrices(transposed);
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    uint32_t expected[4] = {};
    for (int i = 0; i < 8; ++i) Put(expected, i, typename Traits::DstLayout()(lane, 16 * i) / 16);
    for (int i = 0; i < 4; ++i) ASSERT_EQ(warp.loaded[lane][i], expected[i]) << "lane " << lane;
  }
}

TEST(Cute, MmaHasItsFragments) {
  CheckMma<cute::SM80_16x8x16_F32BF16BF16F32_TN>(DType::kBf16, FloatToBf16);
  CheckMma<cute::SM80_16x8x16_F32F16F16F32_TN>(DType::kFp16, FloatToFp16);
}

TEST(Cute, Tf32MmaHasItsFragments) {
  using Traits = cute::MMA_Traits<cute::SM80_16x8x8_F32TF32TF32F32_TN>;
  const auto a = [](int place) { return static_cast<float>(place * 37 % 61); };
  const auto b = [](int place) { return static_cast<float>(place * 29 % 59); };
  WarpOperands warp = {};
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
      warp.a[lane][i] = std::bit_cast<uint32_t>(a(Traits::ALayout()(lane, i)));
      warp.b[lane][i / 2] = std::bit_cast<uint32_t>(b(Traits::BLayout()(lane, i / 2)));
    }
  }
  warp.MmaTf32();
  for (int element = 0; element < 4 * kWarpLanes; ++element) {
    const int place = Traits::CLayout()(element / 4, element % 4);
    float expected = 0;
    for (int k = 0; k < 8; ++k) expected += a(place % 16 + 16 * k) * b(place / 16 + 8 * k);
    ASSERT_EQ(warp.sums[element / 4][element % 4], expected) << element;
  }
}

TEST(Cute, LdmatrixHasItsFragments) {
  CheckLoadMatrices<cute::SM75_U32x4_LDSM_N>(/*transposed=*/false);
  CheckLoadMatrices<cute::SM75_U16x8_LDSM_T>(/*transposed=*/true);
}

}  // namespace
}  // namespace reckv::sim
