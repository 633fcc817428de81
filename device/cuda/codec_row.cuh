// One warp encodes or decodes one row of device/codec.h. Its lanes take the code bytes in turn.
#pragma once

#include <cmath>
#include <type_traits>

#include "device/codec.h"
#include "device/cuda/kernel_tools.cuh"

namespace reckv::cuda {

// The nearest bf16 on the given side of `value`.
__device__ inline Bf16 RoundToward(float value, bool up) {
  Bf16 rounded;
  Narrow(value, rounded);
  if (up ? Widen(rounded) < value : Widen(rounded) > value)
    rounded.bits += up == (value > 0) ? 1 : -1;
  return rounded;
}

template <typename T>
struct CodecRow {
  T* values;
  RowRange* range;
  uint8_t* codes;
  int32_t width;
  int32_t code_bytes;
  int32_t max_code;
};

template <typename T>
__device__ void EncodeRow(const CodecRow<T>& row) {
  const int lane = threadIdx.x % kWarp;
  float low = Widen(row.values[0]);
  float high = low;
  for (int i = lane; i < row.width; i += kWarp) {
    const float value = Widen(row.values[i]);
    low = fminf(low, value);
    high = fmaxf(high, std::isnan(value) ? INFINITY : value);  // fmaxf alone would drop a NaN.
  }
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    low = fminf(low, __shfl_xor_sync(0xFFFFFFFF, low, distance));
    high = fmaxf(high, __shfl_xor_sync(0xFFFFFFFF, high, distance));
  }
  const Bf16 offset = RoundToward(low, /*up=*/false);
  const Bf16 scale = RoundToward((high - Widen(offset)) / row.max_code, /*up=*/true);
  if (lane == 0) *row.range = {scale.bits, offset.bits};

  constexpr float kSmallestNormal = 0x1p-126F;
  const float inverse = Widen(scale) >= kSmallestNormal ? 1 / Widen(scale) : 0;
  for (int i = lane; i < row.code_bytes; i += kWarp) {
    int packed = 0;
    for (int at = i, shift = 0; at < row.width; at += row.code_bytes, shift += 4) {
      const float code = rintf((Widen(row.values[at]) - Widen(offset)) * inverse);
      packed |= static_cast<int>(fminf(fmaxf(code, 0), row.max_code)) << shift;
    }
    row.codes[i] = static_cast<uint8_t>(packed);
  }
}

template <typename T>
__device__ void DecodeRow(const CodecRow<T>& row) {
  const int lane = threadIdx.x % kWarp;
  const float scale = Widen(Bf16{row.range->scale});
  const float offset = Widen(Bf16{row.range->offset});
  const bool clamps = std::is_same_v<T, Fp16> && std::isfinite(scale);
  for (int i = lane; i < row.code_bytes; i += kWarp) {
    int packed = row.codes[i];
    for (int at = i; at < row.width; at += row.code_bytes, packed >>= 4) {
      float value = fmaf(static_cast<float>(packed & row.max_code), scale, offset);
      if (clamps) value = fminf(fmaxf(value, -kLargestFp16), kLargestFp16);
      Narrow(value, row.values[at]);
    }
  }
}

}  // namespace reckv::cuda
