// Scalar conversions between float and the 16-bit types, rounding to nearest even.
#pragma once

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "reckv/types.h"

namespace reckv {

inline float Bf16ToFloat(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

inline uint16_t FloatToBf16(float value) {
  if (std::isnan(value)) return 0x7FC0;
  const auto bits = std::bit_cast<uint32_t>(value);
  return static_cast<uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

inline float Fp16ToFloat(uint16_t bits) {
  const uint32_t sign = (bits & 0x8000U) << 16;
  const uint32_t exponent = (bits >> 10) & 0x1FU;
  const uint32_t mantissa = bits & 0x3FFU;
  if (exponent == 0) {
    return std::bit_cast<float>(sign |
                                std::bit_cast<uint32_t>(static_cast<float>(mantissa) * 0x1p-24F));
  }
  const uint32_t wide_exponent = exponent == 0x1F ? 0xFF : exponent + (127 - 15);
  return std::bit_cast<float>(sign | wide_exponent << 23 | mantissa << 13);
}

inline uint16_t FloatToFp16(float value) {
  if (std::isnan(value)) return 0x7E00;
  const uint32_t sign = (std::bit_cast<uint32_t>(value) >> 16) & 0x8000U;
  const float size = std::fabs(value);
  if (size >= 65520.0F) return static_cast<uint16_t>(sign | 0x7C00);
  if (size < 0x1p-14F) return static_cast<uint16_t>(sign | std::lrint(size * 0x1p24F));
  const uint32_t bits = std::bit_cast<uint32_t>(size) - ((127U - 15) << 23);
  return static_cast<uint16_t>(sign | (bits + 0xFFF + ((bits >> 13) & 1)) >> 13);
}

// Element `index` of an array of `dtype`, which need not be aligned.
inline float LoadElement(DType dtype, const std::byte* array, size_t index) {
  if (dtype == DType::kFp32) {
    float value = 0;
    std::memcpy(&value, array + index * sizeof(value), sizeof(value));
    return value;
  }
  uint16_t bits = 0;
  std::memcpy(&bits, array + index * sizeof(bits), sizeof(bits));
  return dtype == DType::kBf16 ? Bf16ToFloat(bits) : Fp16ToFloat(bits);
}

inline void StoreElement(DType dtype, float value, std::byte* array, size_t index) {
  if (dtype == DType::kFp32) {
    std::memcpy(array + index * sizeof(value), &value, sizeof(value));
    return;
  }
  const uint16_t bits = dtype == DType::kBf16 ? FloatToBf16(value) : FloatToFp16(value);
  std::memcpy(array + index * sizeof(bits), &bits, sizeof(bits));
}

}  // namespace reckv
