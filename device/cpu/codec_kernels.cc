#include "device/cpu/codec_kernels.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/codec_kernels.cc"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>  // Compiles the rest of this file once for each target.

#include "base/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace reckv::cpu::HWY_NAMESPACE {
namespace {

using Ints = hn::RebindToSigned<Floats>;
using Bytes = hn::Rebind<uint8_t, Floats>;

// The nearest bf16 on the given side of `value`.
uint16_t RoundBf16(float value, bool up) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const bool away_from_zero = up != std::signbit(value);
  return static_cast<uint16_t>((bits >> 16) + (away_from_zero && (bits & 0xFFFF) != 0 ? 1 : 0));
}

// These take the first `count` lanes, and touch no memory beyond them. Missing lanes repeat the
// first.
template <DType kType>
HWY_INLINE Vector LoadSome(const std::byte* row, int first, int count) {
  if (HWY_LIKELY(count >= kLanes)) return LoadWide<kType>(row, first);
  float lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = LoadElement(kType, row, first + (i < count ? i : 0));
  return hn::LoadU(kFloats, lanes);
}

template <DType kType>
HWY_INLINE void StoreSome(Vector values, std::byte* row, int first, int count) {
  std::byte* const place = row + first * ElementBytes(kType);
  if (HWY_LIKELY(count >= kLanes)) return StoreNarrow(kType, values, place);
  alignas(float) std::byte lanes[kLanes * sizeof(float)];
  StoreNarrow(kType, values, lanes);
  std::memcpy(place, lanes, count * ElementBytes(kType));
}

HWY_INLINE hn::Vec<Ints> LoadCodes(const std::byte* codes, int count) {
  uint8_t lanes[kLanes] = {};
  const auto* from = reinterpret_cast<const uint8_t*>(codes);
  if (HWY_UNLIKELY(count < kLanes)) from = static_cast<uint8_t*>(std::memcpy(lanes, codes, count));
  return hn::PromoteTo(Ints(), hn::LoadU(Bytes(), from));
}

HWY_INLINE void StoreCodes(hn::Vec<Ints> values, std::byte* codes, int count) {
  const auto bytes = hn::DemoteTo(Bytes(), values);
  if (HWY_LIKELY(count >= kLanes))
    return hn::StoreU(bytes, Bytes(), reinterpret_cast<uint8_t*>(codes));
  uint8_t lanes[kLanes];
  hn::StoreU(bytes, Bytes(), lanes);
  std::memcpy(codes, lanes, count);
}

template <DType kType>
RowRange RangeOf(const EncodedLayer& layer, const std::byte* row) {
  Vector low = hn::Set(kFloats, INFINITY);
  Vector high = hn::Set(kFloats, -INFINITY);
  auto finite = hn::FirstN(kFloats, kLanes);  // Min and Max may drop a NaN.
  for (int i = 0; i < layer.head_dim; i += kLanes) {
    const Vector values = LoadSome<kType>(row, i, layer.head_dim - i);
    low = hn::Min(low, values);
    high = hn::Max(high, values);
    finite = hn::And(finite, hn::IsFinite(values));
  }
  const uint16_t offset = RoundBf16(hn::GetLane(hn::MinOfLanes(kFloats, low)), /*up=*/false);
  const float spread = hn::GetLane(hn::MaxOfLanes(kFloats, high)) - Bf16ToFloat(offset);
  if (!hn::AllTrue(kFloats, finite) || !std::isfinite(spread)) return {FloatToBf16(NAN), 0};
  return {RoundBf16(spread / static_cast<float>(layer.max_code()), /*up=*/true), offset};
}

template <DType kType>
void EncodeRow(const EncodedLayer& layer, RowRange range, const std::byte* row, std::byte* codes) {
  const float scale = Bf16ToFloat(range.scale);
  const Vector inverse = hn::Set(kFloats, std::isnormal(scale) ? 1 / scale : 0);
  const Vector offset = hn::Set(kFloats, Bf16ToFloat(range.offset));
  const int code_bytes = layer.code_bytes();
  for (int i = 0; i < code_bytes; i += kLanes) {
    auto packed = hn::Zero(Ints());
    for (int first = i, shift = 0; first < layer.head_dim; first += code_bytes, shift += 4) {
      const Vector values = LoadSome<kType>(row, first, layer.head_dim - first);
      const auto code = hn::NearestInt(hn::Mul(hn::Sub(values, offset), inverse));
      packed = hn::Or(packed,
                      hn::ShiftLeftSame(hn::And(code, hn::Set(Ints(), layer.max_code())), shift));
    }
    StoreCodes(packed, codes + i, code_bytes - i);
  }
}

template <DType kType>
void DecodeRow(const EncodedLayer& layer, RowRange range, const std::byte* codes, std::byte* row) {
  const Vector scale = hn::Set(kFloats, Bf16ToFloat(range.scale));
  const Vector offset = hn::Set(kFloats, Bf16ToFloat(range.offset));
  const auto mask = hn::Set(Ints(), layer.max_code());
  const int code_bytes = layer.code_bytes();
  const int head_dim = layer.head_dim;
  const bool clamps = kType == DType::kFp16 && std::isfinite(Bf16ToFloat(range.scale));
  const Vector largest = hn::Set(kFloats, kLargestFp16);
  for (int i = 0; i < code_bytes; i += kLanes) {
    auto packed = LoadCodes(codes + i, code_bytes - i);
    for (int first = i; first < head_dim; first += code_bytes) {
      Vector values = hn::MulAdd(hn::ConvertTo(kFloats, hn::And(packed, mask)), scale, offset);
      if (clamps) values = hn::Min(hn::Max(values, hn::Neg(largest)), largest);
      StoreSome<kType>(values, row, first, std::min(code_bytes - i, head_dim - first));
      packed = hn::ShiftRight<4>(packed);
    }
  }
}

void Encode(const EncodedLayer& layer, DType dtype, const std::byte* page, std::byte* encoded) {
  WithType(dtype, [&](auto type) {
    for (size_t i = 0; i < layer.rows; ++i) {
      const std::byte* const row = page + i * layer.head_dim * ElementBytes(type);
      const RowRange range = RangeOf<type>(layer, row);
      std::memcpy(encoded + i * sizeof(range), &range, sizeof(range));
      EncodeRow<type>(layer, range, row, encoded + layer.CodesOffset(i));
    }
  });
}

void Decode(const EncodedLayer& layer, DType dtype, const std::byte* encoded, std::byte* page) {
  WithType(dtype, [&](auto type) {
    for (size_t i = 0; i < layer.rows; ++i) {
      RowRange range{};
      std::memcpy(&range, encoded + i * sizeof(range), sizeof(range));
      DecodeRow<type>(layer, range, encoded + layer.CodesOffset(i),
                      page + i * layer.head_dim * ElementBytes(type));
    }
  });
}

// A history is far larger than the caches, but memcpy sees only a page of it, and so would first
// read every line that it is about to overwrite.
void Copy(const std::byte* from, size_t bytes, std::byte* to) {
  constexpr size_t kMinStreamedBytes = 32 << 10;
  constexpr size_t kVectorBytes = kLanes * sizeof(uint32_t);
  if (HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128 || bytes < kMinStreamedBytes ||
      (reinterpret_cast<uintptr_t>(to) | bytes) % kVectorBytes != 0) {
    std::memcpy(to, from, bytes);
    return;
  }
  for (size_t at = 0; at < bytes; at += kVectorBytes) {
    hn::Stream(LoadBytes(kWords, from + at), kWords, reinterpret_cast<uint32_t*>(to + at));
  }
  hwy::FlushStream();
}

}  // namespace
}  // namespace reckv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

namespace reckv::cpu::HWY_NAMESPACE {

const CodecKernels* CodecKernelsIfSupported() {
  static const CodecKernels kernels = {hwy::TargetName(HWY_TARGET), Encode, Decode, Copy};
  return RECKV_TARGET_IS_SUPPORTED ? &kernels : nullptr;
}

}  // namespace reckv::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace reckv::cpu {

std::span<const CodecKernels* const> SupportedCodecKernels() {
  static const auto supported =
      SupportedTables<CodecKernels>({RECKV_EACH_TARGET(CodecKernelsIfSupported)});
  return supported;
}

}  // namespace reckv::cpu
#endif
