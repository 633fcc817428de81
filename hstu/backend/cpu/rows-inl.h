// Kernels over one row at a time.
#if defined(RECKV_CPU_ROWS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef RECKV_CPU_ROWS_INL_H_
#undef RECKV_CPU_ROWS_INL_H_
#else
#define RECKV_CPU_ROWS_INL_H_
#endif

#include <cmath>

#include "hstu/backend/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace reckv::cpu::HWY_NAMESPACE {

// Σ term(i) for i below `size`, where `terms` gives kLanes of them at once.
template <typename Terms, typename Term>
HWY_INLINE float Sum(int size, const Terms& terms, const Term& term) {
  Vector even = hn::Zero(kFloats);
  Vector odd = even;
  int i = 0;
  for (; i + 2 * kLanes <= size; i += 2 * kLanes) {
    even = hn::Add(even, terms(i));
    odd = hn::Add(odd, terms(i + kLanes));
  }
  float sum = hn::GetLane(hn::SumOfLanes(kFloats, hn::Add(even, odd)));
  for (; i < size; ++i) sum += term(i);
  return sum;
}

// LayerNorm's gain for a row whose squares overflow a float, where the gain would otherwise be 0.
inline HWY_NOINLINE float GainOfHugeRow(const NormWeights& norm, const float* input, double mean,
                                        double factor) {
  double squares = -norm.padding * mean * mean;
  for (int i = 0; i < norm.size; ++i) squares += (input[i] - mean) * (input[i] - mean);
  const double variance = std::max(squares, 0.0) / (norm.size - norm.padding);
  return static_cast<float>(factor / std::sqrt(variance * factor * factor + norm.epsilon));
}

inline void LayerNorm(const NormWeights& norm, const float* input, float factor, const float* gate,
                      float* output) {
  const int size = norm.size;
  const int count = size - norm.padding;
  const auto inputs = [&](int i) HWY_ATTR { return hn::LoadU(kFloats, input + i); };
  const float mean = Sum(size, inputs, [&](int i) { return input[i]; }) / count;
  const auto centred = [&](int i) HWY_ATTR { return hn::Sub(inputs(i), hn::Set(kFloats, mean)); };
  float squares = Sum(
      size, [&](int i) HWY_ATTR { return hn::Mul(centred(i), centred(i)); },
      [&](int i) { return (input[i] - mean) * (input[i] - mean); });
  if (norm.padding > 0) squares = std::max(squares - norm.padding * mean * mean, 0.0F);
  const float variance = squares / count * factor * factor + norm.epsilon;
  const float gain = HWY_LIKELY(std::isfinite(variance)) ? factor / std::sqrt(variance)
                                                         : GainOfHugeRow(norm, input, mean, factor);

  int i = 0;
  for (; i + kLanes <= size; i += kLanes) {
    Vector value =
        hn::MulAdd(hn::Mul(centred(i), hn::Set(kFloats, gain)), hn::LoadU(kFloats, norm.scale + i),
                   hn::LoadU(kFloats, norm.shift + i));
    if (gate != nullptr) value = hn::Mul(value, hn::LoadU(kFloats, gate + i));
    hn::StoreU(value, kFloats, output + i);
  }
  for (; i < size; ++i) {
    const float value = (input[i] - mean) * gain * norm.scale[i] + norm.shift[i];
    output[i] = gate != nullptr ? value * gate[i] : value;
  }
}

inline void AddScaled(DType dtype, const std::byte* row, float factor, int size, float* sum) {
  WithType(dtype, [=](auto type) HWY_ATTR {
    int i = 0;
    for (; i + kLanes <= size; i += kLanes) {
      const Vector term = LoadWide<type()>(row, i);
      hn::StoreU(hn::MulAdd(term, hn::Set(kFloats, factor), hn::LoadU(kFloats, sum + i)), kFloats,
                 sum + i);
    }
    for (; i < size; ++i) sum[i] += factor * LoadElement(type, row, i);
  });
}

inline float Dot(DType dtype, const std::byte* row, const float* other, int size) {
  return WithType(dtype, [=](auto type) HWY_ATTR {
    constexpr DType kType = type();
    return Sum(
        size,
        [=](int i)
            HWY_ATTR { return hn::Mul(LoadWide<kType>(row, i), hn::LoadU(kFloats, other + i)); },
        [=](int i) { return LoadElement(kType, row, i) * other[i]; });
  });
}

}  // namespace reckv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
