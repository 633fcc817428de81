// SiLU and shuffles on vectors of floats.
#if defined(RECKV_CPU_VECTOR_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef RECKV_CPU_VECTOR_INL_H_
#undef RECKV_CPU_VECTOR_INL_H_
#else
#define RECKV_CPU_VECTOR_INL_H_
#endif

#include <hwy/highway.h>

#include "base/simd-inl.h"
#include "hstu/backend/cpu/kernels.h"

// An array of vectors stays in registers only if every loop over it is unrolled.
#define RECKV_UNROLL _Pragma("GCC unroll 16")

HWY_BEFORE_NAMESPACE();
namespace reckv::cpu::HWY_NAMESPACE {

// The first and the second bf16 of each 32-bit lane.
HWY_INLINE Vector WidenFirst(Vector pairs) {
  return hn::BitCast(kFloats, hn::ShiftLeft<16>(hn::BitCast(kWords, pairs)));
}
HWY_INLINE Vector WidenSecond(Vector pairs) {
  return hn::And(pairs, hn::BitCast(kFloats, hn::Set(kWords, 0xFFFF0000U)));
}

// x / (1 + e⁻ˣ), within a few units in the last place.
HWY_INLINE Vector Silu(Vector x) {
  // e⁻ˣ = 2ⁿ·2ᶠ, with n whole and |f| ≤ ½. Adding kRounder leaves n + 127 in the lowest bits.
  constexpr float kRounder = 0x1.8p23F + 127;
  const Vector limit = hn::Set(kFloats, 87);
  const Vector clamped = hn::Max(hn::Min(x, limit), hn::Set(kFloats, -87));
  const Vector minus_log2e = hn::Set(kFloats, -1.44269504F);
  const Vector rounded = hn::MulAdd(clamped, minus_log2e, hn::Set(kFloats, kRounder));
  const Vector f = hn::MulAdd(clamped, minus_log2e, hn::Sub(hn::Set(kFloats, kRounder), rounded));
  Vector power = hn::Set(kFloats, 1.3276472e-3F);  // A minimax fit of 2ᶠ.
  power = hn::MulAdd(power, f, hn::Set(kFloats, 9.6755413e-3F));
  power = hn::MulAdd(power, f, hn::Set(kFloats, 5.5507133e-2F));
  power = hn::MulAdd(power, f, hn::Set(kFloats, 2.4022120e-1F));
  power = hn::MulAdd(power, f, hn::Set(kFloats, 6.9314697e-1F));
  power = hn::MulAdd(power, f, hn::Set(kFloats, 1.0000001F));
  const Vector two_to_n = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kWords, rounded)));
  return hn::Div(x, hn::MulAdd(power, two_to_n, hn::Set(kFloats, 1)));
}

#if HWY_TARGET != HWY_SCALAR
// Transposes each block of 128 bits across four vectors.
HWY_INLINE void TransposeInBlocks(Vector* four) {
  const hn::Repartition<uint64_t, Floats> wide;
  const auto low = [&](int i) HWY_ATTR {
    return hn::BitCast(wide, hn::InterleaveLower(kFloats, four[i], four[i + 1]));
  };
  const auto high = [&](int i) HWY_ATTR {
    return hn::BitCast(wide, hn::InterleaveUpper(kFloats, four[i], four[i + 1]));
  };
  const decltype(low(0)) pairs[2][2] = {{low(0), low(2)}, {high(0), high(2)}};
  RECKV_UNROLL
  for (int i = 0; i < 2; ++i) {
    four[2 * i] = hn::BitCast(kFloats, hn::InterleaveLower(wide, pairs[i][0], pairs[i][1]));
    four[2 * i + 1] = hn::BitCast(kFloats, hn::InterleaveUpper(wide, pairs[i][0], pairs[i][1]));
  }
}

// Gives the even blocks of both to `front`, and the odd ones to `back`.
HWY_INLINE void DealBlocks(Vector& front, Vector& back) {
#if HWY_TARGET == HWY_AVX3
  const Vector even = {_mm512_shuffle_f32x4(front.raw, back.raw, 0x88)};
  back = {_mm512_shuffle_f32x4(front.raw, back.raw, 0xDD)};
#else
  const Vector even = hn::ConcatLowerLower(kFloats, back, front);
  back = hn::ConcatUpperUpper(kFloats, back, front);
#endif
  front = even;
}
#endif

// Transposes a square of 32-bit lanes.
HWY_INLINE void Transpose([[maybe_unused]] Vector (&square)[kLanes]) {
#if HWY_TARGET != HWY_SCALAR
  RECKV_UNROLL
  for (int i = 0; i < kLanes; i += 4) TransposeInBlocks(square + i);
  RECKV_UNROLL
  for (int apart = 4; apart < kLanes; apart *= 2) {
    RECKV_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if ((i & apart) == 0) DealBlocks(square[i], square[i | apart]);
    }
  }
#endif
}

}  // namespace reckv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
