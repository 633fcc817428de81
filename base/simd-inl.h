// Vectors of floats, and their conversions from and to the stored types. Like each -inl.h file, it
// is read once for each target.
#if defined(RECKV_BASE_SIMD_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef RECKV_BASE_SIMD_INL_H_
#undef RECKV_BASE_SIMD_INL_H_
#else
#define RECKV_BASE_SIMD_INL_H_
#endif

#include <hwy/highway.h>

#include <cstring>
#include <type_traits>

#include "base/float16.h"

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
  hn::TFromD<Tag> lanes[hn::MaxLanes(Tag())];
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
    const Vector wide =
        hn::PromoteTo(kFloats, LoadBytes(hn::Rebind<hwy::float16_t, Floats>(), bytes));
#if HWY_TARGET <= HWY_AVX2 && !defined(HWY_DISABLE_F16C)
    return wide;
#else
    // Without an instruction for it, Highway widens infinities and NaNs to numbers from 2¹⁶ up.
    return hn::IfThenElse(hn::Ge(hn::Abs(wide), hn::Set(kFloats, 0x1p16F)),
                          hn::Or(wide, hn::Set(kFloats, INFINITY)), wide);
#endif
  } else {
    const auto bits = hn::PromoteTo(kWords, LoadBytes(hn::Rebind<uint16_t, Floats>(), bytes));
    return hn::BitCast(kFloats, hn::ShiftLeft<16>(bits));
  }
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

}  // namespace reckv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
