// Rounding floats to pairs of int16, and multiplying those. A pair fills the 32-bit lane of a
// float.
//
// Each factor of a product is scaled so that its L2 norm is kPairNorm. By Cauchy-Schwarz no sum of
// products then leaves int32, whatever the length, and exact sums are the same in any order. A row
// that holds a NaN or an infinity, or whose squares overflow, gets a unit that is not finite, and
// so spoils its own results and no others.
#if defined(RECKV_CPU_PAIRS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef RECKV_CPU_PAIRS_INL_H_
#undef RECKV_CPU_PAIRS_INL_H_
#else
#define RECKV_CPU_PAIRS_INL_H_
#endif

#include <algorithm>
#include <array>
#include <bit>

#include "hstu/backend/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace reckv::cpu::HWY_NAMESPACE {

using Integers = hn::RebindToSigned<Floats>;
using IntVector = hn::Vec<Integers>;
inline constexpr Integers kIntegers;

// Just under int16's limit, since a row may have only one element that is not zero.
inline constexpr float kPairNorm = 32700;
// Smaller norms count as this one. Their squares may have underflowed.
inline constexpr float kLeastNorm = 0x1p-50F;

// Rounds value · factor to the nearest integer, and leaves that in the low half of each lane.
HWY_INLINE IntVector RoundScaled(Vector value, Vector factor) {
  return hn::BitCast(kIntegers, hn::MulAdd(value, factor, hn::Set(kFloats, 0x1.8p23F)));
}

// Pairs the low halves of each lane of `first` and `second`.
HWY_INLINE Vector PairLanes(IntVector first, IntVector second) {
#if HWY_TARGET == HWY_AVX3
  // One shuffle moves bytes 0 and 1 of each lane of `second` over bytes 2 and 3 of `first`.
  const __m512i upward = _mm512_set4_epi32(0x0D0C0000, 0x09080000, 0x05040000, 0x01000000);
  return hn::BitCast(kFloats, IntVector{_mm512_mask_shuffle_epi8(first.raw, 0xCCCCCCCCCCCCCCCC,
                                                                 second.raw, upward)});
#else
  const auto high = hn::ShiftLeft<16>(hn::BitCast(kWords, second));
  return hn::BitCast(kFloats, hn::OrAnd(high, hn::BitCast(kWords, first), hn::Set(kWords, 0xFFFF)));
#endif
}

// Pairs the low halves of neighbouring lanes: those of `front`, then those of `back`.
HWY_INLINE Vector PairNeighbours(IntVector front, IntVector back) {
#if HWY_TARGET == HWY_SCALAR
  return PairLanes(front, back);
#else
  const hn::Repartition<uint16_t, Floats> halves;
  return hn::BitCast(kFloats,
                     hn::ConcatEven(halves, hn::BitCast(halves, back), hn::BitCast(halves, front)));
#endif
}

// Quantises the `vectors` vectors that load(i) gives, an even number. Zeros at the end change
// nothing. Gives the unit.
template <typename Load>
HWY_INLINE float QuantizeVectors(int vectors, const Load& load, float* pairs) {
  Vector even = hn::Zero(kFloats);
  Vector odd = even;
  for (int i = 0; i < vectors; i += 2) {
    const Vector front = load(i);
    const Vector back = load(i + 1);
    even = hn::MulAdd(front, front, even);
    odd = hn::MulAdd(back, back, odd);
  }
  const Vector squares = hn::SumOfLanes(kFloats, hn::Add(even, odd));
  const Vector norm = hn::Add(hn::Sqrt(squares), hn::Set(kFloats, kLeastNorm));
  const Vector factor = hn::Div(hn::Set(kFloats, kPairNorm), norm);
  for (int i = 0; i < vectors; i += 2) {
    hn::StoreU(PairNeighbours(RoundScaled(load(i), factor), RoundScaled(load(i + 1), factor)),
               kFloats, pairs + i / 2 * kLanes);
  }
  return hn::GetLane(norm) * (1 / kPairNorm);
}

inline float Quantize(const float* row, int size, float* pairs) {
  const int whole = size / (2 * kLanes) * 2;
  const auto from_row = [&](int i) HWY_ATTR { return hn::LoadU(kFloats, row + i * kLanes); };
  if (HWY_LIKELY(whole * kLanes == size)) return QuantizeVectors(whole, from_row, pairs);
  float rest[2 * kLanes] = {};
  std::copy(row + whole * kLanes, row + size, rest);
  const auto padded = [&](int i) HWY_ATTR {
    return i < whole ? from_row(i) : hn::LoadU(kFloats, rest + (i - whole) * kLanes);
  };
  return QuantizeVectors(whole + 2, padded, pairs);
}

// Adds the products of the pairs in each lane to a sum. Arm keeps half of that sum in `rest`.
template <bool kVnni>
HWY_INLINE IntVector AddPairProducts(Vector left, Vector right, IntVector sum,
                                     [[maybe_unused]] IntVector& rest) {
#if HWY_TARGET == HWY_SCALAR
  const auto a = std::bit_cast<std::array<int16_t, 2>>(left.raw);
  const auto b = std::bit_cast<std::array<int16_t, 2>>(right.raw);
  return hn::Add(sum, hn::Set(kIntegers, a[0] * b[0] + a[1] * b[1]));
#else
#if HWY_TARGET == HWY_AVX3
  if constexpr (kVnni) {  // Highway 1.0 lacks it.
    auto lanes = sum.raw;
    asm("vpdpwssd %2, %1, %0" : "+v"(lanes) : "v"(left.raw), "v"(right.raw));
    return {lanes};
  }
#endif
  const hn::Repartition<int16_t, Floats> halves;
  sum = hn::ReorderWidenMulAccumulate(kIntegers, hn::BitCast(halves, left),
                                      hn::BitCast(halves, right), sum, rest);
#if HWY_ARCH_X86 && HWY_TARGET != HWY_EMU128
  // Or the compiler regroups the additions of an unrolled loop, and runs out of registers.
  auto lanes = sum.raw;
  asm("" : "+v"(lanes));
  sum = {lanes};
#endif
  return sum;
#endif
}

HWY_INLINE Vector PairSumToFloats(IntVector sum, [[maybe_unused]] IntVector rest) {
#if HWY_TARGET != HWY_SCALAR
  sum = hn::RearrangeToOddPlusEven(sum, rest);
#endif
  return hn::ConvertTo(kFloats, sum);
}

}  // namespace reckv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
