// Conversions and SiLU on vectors of floats. Like each -inl.h file, it is read once for each
// target.
#if defined(RECKV_CPU_VECTOR_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef RECKV_CPU_VECTOR_INL_H_
#undef RECKV_CPU_VECTOR_INL_H_
#else
#define RECKV_CPU_VECTOR_INL_H_
#endif

#include <hwy/highway.h>

#include <cstring>
#include <type_traits>

#include "base/float16.h"
#include "hstu/cpu/kernels.h"

// An array of vectors stays in registers only if every loop over it is unrolled.
#define RECKV_UNROLL _Pragma("GCC unroll 16")

HWY_BEFORE_NAMESPACE();
namespace reckv::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Words = hn::RebindToUnsigned<Floats>;
using Vector = hn::Vec<Floats>;

inline constexpr Floats kFloats;
inline constexpr Words kWords;
inline constexpr int kLanes = hn::MaxLanes(kFloats);

// Calls `function` with `dtype` as a constant.
template <typename Function>
HWY_INLINE auto WithType(DType dtype, const Function& function) {
  if (dtype == DType::kBf16) return function(std::integral_constant<DType, DType::kBf16>());
  if (dtype == DType::kFp16) return function(std::integral_constant<DType, DType::kFp16>());
  return function(std::integral_constant<DType, DType::kFp32>());
}

// A vector from any address, aligned for its lanes or not.
template <typename Tag>
HWY_INLINE hn::Vec<Tag> LoadBytes(Tag tag, const std::byte* bytes) {
#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128
  hn::TFromD<Tag> lanes[kLanes];
  std::memcpy(lanes, bytes, sizeof(lanes));
  return hn::LoadU(tag, lanes);
#else
  const hn::Repartition<uint8_t, Tag> bytes_tag;
  using Bits = hn::RebindToUnsigned<Tag>;
  const auto loaded = hn::LoadU(bytes_tag, reinterpret_cast<const uint8_t*>(bytes));
  return hn::BitCast(tag, hn::BitCast(Bits(), loaded));
#endif
}

// Elements [index, index + kLanes) of an array of kType.
template <DType kType>
HWY_INLINE Vector LoadWide(const std::byte* array, size_t index) {
  const std::byte* const bytes = array + index * ElementBytes(kType);
  if constexpr (kType == DType::kFp32) {
    return LoadBytes(kFloats, bytes);
  } else if constexpr (kType == DType::kFp16) {
    return hn::PromoteTo(kFloats, LoadBytes(hn::Rebind<hwy::float16_t, Floats>(), bytes));
  } else {
    const auto bits = hn::PromoteTo(kWords, LoadBytes(hn::Rebind<uint16_t, Floats>(), bytes));
    return hn::BitCast(kFloats, hn::ShiftLeft<16>(bits));
  }
}

// The first and the second bf16 of each 32-bit lane.
HWY_INLINE Vector WidenFirst(Vector pairs) {
  return hn::BitCast(kFloats, hn::ShiftLeft<16>(hn::BitCast(kWords, pairs)));
}
HWY_INLINE Vector WidenSecond(Vector pairs) {
  return hn::And(pairs, hn::BitCast(kFloats, hn::Set(kWords, 0xFFFF0000U)));
}

// Stores kLanes elements, rounded to nearest even. Highway's own conversions truncate to bf16
// everywhere, and to fp16 wherever they have no instruction for it.
HWY_INLINE void StoreNarrow(DType dtype, Vector value, std::byte* array) {
  if (dtype == DType::kFp32) return hn::StoreU(value, kFloats, reinterpret_cast<float*>(array));
  if (dtype == DType::kBf16) {
    const auto number = hn::IfThenElse(hn::IsNaN(value), hn::Set(kFloats, NAN), value);
    const auto bits = hn::BitCast(kWords, number);
    const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(kWords, 1));
    const auto rounded = hn::ShiftRight<16>(hn::Add(hn::Add(bits, odd), hn::Set(kWords, 0x7FFF)));
    const hn::Rebind<uint16_t, Floats> halves;
    return hn::StoreU(hn::DemoteTo(halves, hn::BitCast(hn::RebindToSigned<Floats>(), rounded)),
                      halves, reinterpret_cast<uint16_t*>(array));
  }
#if HWY_TARGET <= HWY_AVX2 && !defined(HWY_DISABLE_F16C)
  const hn::Rebind<hwy::float16_t, Floats> halves;
  hn::StoreU(hn::DemoteTo(halves, value), halves, reinterpret_cast<hwy::float16_t*>(array));
#else
  float lanes[kLanes];
  hn::StoreU(value, kFloats, lanes);
  for (int lane = 0; lane < kLanes; ++lane) StoreElement(DType::kFp16, lanes[lane], array, lane);
#endif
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

// Transposes a square of 32-bit lanes. Each round rotates the bits of an element's index by one.
HWY_INLINE void Transpose([[maybe_unused]] Vector (&square)[kLanes]) {
#if HWY_TARGET != HWY_SCALAR
  RECKV_UNROLL
  for (int round = 1; round < kLanes; round *= 2) {
    Vector next[kLanes];
    RECKV_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      next[i] = hn::ConcatEven(kFloats, square[2 * i + 1], square[2 * i]);
      next[i + kLanes / 2] = hn::ConcatOdd(kFloats, square[2 * i + 1], square[2 * i]);
    }
    RECKV_UNROLL
    for (int i = 0; i < kLanes; ++i) square[i] = next[i];
  }
#endif
}

}  // namespace reckv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
