#pragma once

#include <cstddef>
#include <cstdint>

namespace reckv {

inline constexpr size_t kKiB = size_t{1} << 10;
inline constexpr size_t kMiB = size_t{1} << 20;
inline constexpr size_t kGiB = size_t{1} << 30;

template <typename T>
constexpr T DivCeil(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T>
constexpr T RoundUp(T value, T multiple) {
  return DivCeil(value, multiple) * multiple;
}

constexpr double ToGiB(uint64_t bytes) { return static_cast<double>(bytes) / kGiB; }
constexpr uint64_t FromGiB(double gib) { return static_cast<uint64_t>(gib * kGiB); }

}  // namespace reckv
