// Quantises K and V from their pages into panels of int16 pairs, one at a time, which stay in L1.
#if defined(RECKV_CPU_KV_PAIRS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef RECKV_CPU_KV_PAIRS_INL_H_
#undef RECKV_CPU_KV_PAIRS_INL_H_
#else
#define RECKV_CPU_KV_PAIRS_INL_H_
#endif

#include <algorithm>

#include "hstu/backend/cpu/key_block-inl.h"
#include "hstu/backend/cpu/pairs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace reckv::cpu::HWY_NAMESPACE {

// The largest magnitude in a key's V. A column of a block then has a norm of at most 16 times this.
inline constexpr float kValuePeak = 4095;
static_assert(kKeyBlock == 16 * 16 && 16.0 * kValuePeak * (kPairNorm + 16) < 0x1p31);

// Packing a line of a panel takes about as long as multiplying it by so many rows. Each pass tells
// Lookahead its share of that.
inline constexpr int kPackRows = 12;

// Sums the squares of a key in each lane, and then rounds those keys by their norms.
class KeyScaler {
 public:
  HWY_INLINE KeyScaler() : even_(hn::Zero(kFloats)), odd_(even_), factor_(even_) {}

  HWY_INLINE void Measure(Vector first, Vector second) {
    even_ = hn::MulAdd(first, first, even_);
    odd_ = hn::MulAdd(second, second, odd_);
  }
  HWY_INLINE void Settle(float* units) {
    const Vector norm = hn::Add(hn::Sqrt(hn::Add(even_, odd_)), hn::Set(kFloats, kLeastNorm));
    factor_ = hn::Div(hn::Set(kFloats, kPairNorm), norm);
    hn::StoreU(hn::Mul(norm, hn::Set(kFloats, 1 / kPairNorm)), kFloats, units);
  }
  HWY_INLINE Vector Pair(Vector first, Vector second) const {
    return PairLanes(RoundScaled(first, factor_), RoundScaled(second, factor_));
  }

 private:
  Vector even_;
  Vector odd_;
  Vector factor_;
};

// Line i of the panel pairs elements 2i and 2i + 1 at `offset` from each of `keys`.
template <DType kType>
HWY_NOINLINE void PackKeys(const std::byte* const* keys, size_t offset, int head_dim,
                           const float* gains, Lookahead& ahead, float* panel, float* units) {
  WidenKeys<kType>(keys, offset, head_dim, ahead, panel);
  for (int d = 0; gains != nullptr && d < head_dim; ++d) {
    for (int j = 0; j < kPanelColumns; ++j) panel[d * kPanelColumns + j] *= gains[d];
  }
  if (head_dim % 2 == 1) std::fill_n(panel + head_dim * kPanelColumns, kPanelColumns, 0.0F);
  for (int half = 0; half < kPanelColumns; half += kLanes) {
    const auto line = [&](int d)
                          HWY_ATTR { return hn::Load(kFloats, panel + d * kPanelColumns + half); };
    KeyScaler scaler;
    for (int d = 0; d < head_dim; d += 2) scaler.Measure(line(d), line(d + 1));
    scaler.Settle(units + half);
    for (int d = 0; d < head_dim; d += 2) {
      hn::Store(scaler.Pair(line(d), line(d + 1)), kFloats, panel + d / 2 * kPanelColumns + half);
    }
    ahead.Advance(head_dim * (kPackRows / 2 - kWidenRows) / 2);
  }
  // A survey would take what is left here for large elements.
  const int lines = DivCeil(head_dim, 2);
  std::fill(panel + lines * kPanelColumns, panel + RoundUp(lines, kStepLines) * kPanelColumns,
            0.0F);
}

// The same without gains, for bf16 heads of whole vectors, whose elements are in pairs already.
inline HWY_NOINLINE void PackBf16Keys(const std::byte* const* keys, size_t offset, int head_dim,
                                      Lookahead& ahead, float* panel, float* units) {
  for (int half = 0; half < kPanelColumns; half += kLanes) {
    float* const lines = panel + half;
    KeyScaler scaler;
    for (int first = 0; first < head_dim / 2; first += kLanes) {
      Vector square[kLanes];
      RECKV_UNROLL
      for (int j = 0; j < kLanes; ++j)
        square[j] = LoadWide<DType::kFp32>(keys[half + j] + offset, first);
      Transpose(square);
      RECKV_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        hn::Store(square[i], kFloats, lines + (first + i) * kPanelColumns);
        scaler.Measure(WidenFirst(square[i]), WidenSecond(square[i]));
      }
      ahead.Advance(kLanes * kPackRows / 3);
    }
    scaler.Settle(units + half);
    for (int first = 0; first < head_dim / 2; first += kLanes) {
      RECKV_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        float* const line = lines + (first + i) * kPanelColumns;
        const Vector pairs = hn::Load(kFloats, line);
        hn::Store(scaler.Pair(WidenFirst(pairs), WidenSecond(pairs)), kFloats, line);
      }
      ahead.Advance(kLanes * kPackRows / 6);
    }
  }
}

// Elements [index, index + kLanes) of `values`, times those of `gains` unless that is null.
template <DType kType>
HWY_INLINE Vector LoadGained(const std::byte* values, const float* gains, int index) {
  const Vector loaded = LoadWide<kType>(values, index);
  return gains == nullptr ? loaded : hn::Mul(loaded, hn::LoadU(kFloats, gains + index));
}

// The bits of some magnitudes, one of which is the largest in `values`. NaN counts as the largest.
template <DType kType>
HWY_INLINE IntVector PeakBits(const std::byte* values, const float* gains, int count) {
  const IntVector magnitude = hn::Set(kIntegers, 0x7FFFFFFF);
  IntVector peak = hn::Zero(kIntegers);
  const auto take = [&](Vector some) HWY_ATTR {
    peak = hn::Max(peak, hn::And(hn::BitCast(kIntegers, some), magnitude));
  };
  int i = 0;
#if HWY_TARGET != HWY_SCALAR
  if constexpr (kType == DType::kBf16) {
    const hn::Repartition<int16_t, Floats> halves;
    auto peaks = hn::Zero(halves);
    _Pragma("GCC unroll 4") for (; gains == nullptr && i + 2 * kLanes <= count; i += 2 * kLanes) {
      peaks = hn::Max(peaks, hn::And(LoadBytes(halves, values + 2 * i), hn::Set(halves, 0x7FFF)));
    }
    take(WidenFirst(hn::BitCast(kFloats, peaks)));
    take(WidenSecond(hn::BitCast(kFloats, peaks)));
  }
#endif
  for (; i + kLanes <= count; i += kLanes) take(LoadGained<kType>(values, gains, i));
  for (; i < count; ++i)
    take(hn::Set(kFloats, LoadElement(kType, values, i) * (gains == nullptr ? 1 : gains[i])));
  return peak;
}

// How each key's V is scaled.
struct ValueScales {
  alignas(kCacheLineBytes) float factors[kKeyBlock];
  alignas(kCacheLineBytes) float units[kKeyBlock];
};

template <DType kType>
HWY_NOINLINE void ScaleValues(const KeyBlock& block, size_t offset, int head_dim,
                              const float* gains, Lookahead& ahead, ValueScales& scales) {
  for (int key = 0; key < RoundUp(block.size, kPanelColumns); key += kLanes) {
    Vector square[kLanes];
    for (int j = 0; j < kLanes; ++j) {
      square[j] =
          hn::BitCast(kFloats, PeakBits<kType>(block.keys[key + j] + offset, gains, head_dim));
      ahead.Advance(head_dim * kPackRows / (8 * kPanelColumns));
    }
    Transpose(square);
    IntVector bits = hn::BitCast(kIntegers, hn::Set(kFloats, kLeastNorm));
    RECKV_UNROLL
    for (const Vector& line : square) bits = hn::Max(bits, hn::BitCast(kIntegers, line));
    const Vector peak = hn::BitCast(kFloats, bits);
    hn::Store(hn::Div(hn::Set(kFloats, kValuePeak), peak), kFloats, scales.factors + key);
    hn::Store(hn::Mul(peak, hn::Set(kFloats, 1 / kValuePeak)), kFloats, scales.units + key);
  }
}

// Pairs kPanelColumns elements of two keys' V, each scaled by its factor.
template <DType kType>
HWY_INLINE void PackValueLine(const std::byte* first, const std::byte* second, const float* gains,
                              const float* factors, float* line) {
  const Vector scales[] = {hn::Set(kFloats, factors[0]), hn::Set(kFloats, factors[1])};
  RECKV_UNROLL
  for (int half = 0; half < kPanelColumns; half += kLanes) {
    hn::Store(PairLanes(RoundScaled(LoadGained<kType>(first, gains, half), scales[0]),
                        RoundScaled(LoadGained<kType>(second, gains, half), scales[1])),
              kFloats, line + half);
  }
}

// Line j of the panel pairs `columns` elements at `offset` from keys 2j and 2j + 1.
template <DType kType>
HWY_NOINLINE void PackValues(const KeyBlock& block, size_t offset, int columns, const float* gains,
                             const ValueScales& scales, Lookahead& ahead, float* panel) {
  constexpr int kStepKeys = 2 * kStepLines;
  const bool plain = gains == nullptr && columns == kPanelColumns;
  std::byte padded[2][kPanelColumns * ElementBytes(kType)] = {};
  Lookahead::Metronome metronome(ahead, kStepLines * kPackRows * 3 / 4);
  for (int first = 0, size = block.size; first < size; first += kStepKeys) {
    metronome.Tick();
    float* const lines = panel + first / 2 * kPanelColumns;
    if (HWY_LIKELY(plain)) {
      RECKV_UNROLL
      for (int i = 0; i < kStepKeys; i += 2) {
        PackValueLine<kType>(block.keys[first + i] + offset, block.keys[first + i + 1] + offset,
                             nullptr, scales.factors + first + i, lines + i / 2 * kPanelColumns);
      }
      continue;
    }
    for (int i = 0; i < kStepKeys; i += 2) {
      const std::byte* values[] = {block.keys[first + i] + offset,
                                   block.keys[first + i + 1] + offset};
      for (int j = 0; j < 2 && columns < kPanelColumns; ++j) {
        std::memcpy(padded[j], values[j], columns * ElementBytes(kType));
        values[j] = padded[j];
      }
      PackValueLine<kType>(values[0], values[1], gains, scales.factors + first + i,
                           lines + i / 2 * kPanelColumns);
    }
  }
}

}  // namespace reckv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
