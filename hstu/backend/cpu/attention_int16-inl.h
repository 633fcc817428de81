// Attention over pages in int16, a block of keys at a time. K and V are quantised as a panel of
// them is packed into L1.
//
// In Q·Kᵀ each query and each key is scaled by its own norm. In scores·V the sum runs over keys,
// and a scale that they shared would make a token depend on later ones. So each key's V gets its
// own, which is folded into its scores, and a query's scores are then scaled by their norm in the
// block.
#if defined(RECKV_CPU_ATTENTION_INT16_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef RECKV_CPU_ATTENTION_INT16_INL_H_
#undef RECKV_CPU_ATTENTION_INT16_INL_H_
#else
#define RECKV_CPU_ATTENTION_INT16_INL_H_
#endif

#include <algorithm>

#include "hstu/backend/cpu/key_block-inl.h"

HWY_BEFORE_NAMESPACE();
namespace reckv::cpu::HWY_NAMESPACE {

// The largest magnitude in a key's V. A column of a block then has a norm of at most 16 times this.
inline constexpr float kValuePeak = 4095;
static_assert(kKeyBlock == 16 * 16 && 16.0 * kValuePeak * (kPairNorm + 16) < 0x1p31);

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
                           const float* gains, float* panel, float* units) {
  WidenKeys<kType>(keys, offset, head_dim, panel);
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
  }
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
      ahead.Advance<sizeof(square) / 2>();
    }
    scaler.Settle(units + half);
    for (int first = 0; first < head_dim / 2; first += kLanes) {
      RECKV_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        float* const line = lines + (first + i) * kPanelColumns;
        const Vector pairs = hn::Load(kFloats, line);
        hn::Store(scaler.Pair(WidenFirst(pairs), WidenSecond(pairs)), kFloats, line);
      }
      ahead.Advance<sizeof(Vector) * kLanes / 2>();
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
    for (; gains == nullptr && i + 2 * kLanes <= count; i += 2 * kLanes) {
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
                              const float* gains, ValueScales& scales) {
  for (int key = 0; key < RoundUp(block.size, kPanelColumns); key += kLanes) {
    Vector square[kLanes];
    for (int j = 0; j < kLanes; ++j) {
      square[j] =
          hn::BitCast(kFloats, PeakBits<kType>(block.keys[key + j] + offset, gains, head_dim));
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

// Line j of the panel pairs `columns` elements at `offset` from keys 2j and 2j + 1.
template <DType kType>
HWY_NOINLINE void PackValues(const KeyBlock& block, size_t offset, int columns, const float* gains,
                             const ValueScales& scales, Lookahead& ahead, float* panel) {
  std::byte padded[2][kPanelColumns * ElementBytes(kType)] = {};
  for (int key = 0; key < block.size; key += 2) {
    const std::byte* values[] = {block.keys[key] + offset, block.keys[key + 1] + offset};
    if (HWY_UNLIKELY(columns < kPanelColumns)) {
      for (const int i : {0, 1}) {
        std::memcpy(padded[i], values[i], columns * ElementBytes(kType));
        values[i] = padded[i];
      }
    }
    ahead.Advance<2 * sizeof(padded[0])>();
    const Vector factors[] = {hn::Set(kFloats, scales.factors[key]),
                              hn::Set(kFloats, scales.factors[key + 1])};
    RECKV_UNROLL
    for (int half = 0; half < kPanelColumns; half += kLanes) {
      hn::Store(PairLanes(RoundScaled(LoadGained<kType>(values[0], gains, half), factors[0]),
                          RoundScaled(LoadGained<kType>(values[1], gains, half), factors[1])),
                kFloats, panel + key / 2 * kPanelColumns + half);
    }
  }
}

HWY_INLINE void DivideColumns(const float* gains, int rows, Tile& tile) {
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < kPanelColumns; ++column) tile.rows[row][column] /= gains[column];
  }
}

// One task. Each row of `scores_` and `queries_` keeps its unit in its padding.
class Int16Attention {
 public:
  Int16Attention(const AttentionTask& task, float* scratch)
      : task_(task),
        scores_{scratch, Matrix::StrideFor(kKeyBlock)},
        queries_{scores_.row(task.rows * task.heads), Matrix::StrideFor(DivCeil(task.head_dim, 2))},
        panel_(queries_.row(task.rows * task.heads)) {}

  void QuantizeQueries() const {
    for (int row = 0; row < task_.rows; ++row) {
      for (int head = 0; head < task_.heads; ++head) {
        const float* query = task_.queries.row(row) + head * task_.head_dim;
        if (const float* const gains = From(task_.gains.keys, head * task_.head_dim)) {
          for (int d = 0; d < task_.head_dim; ++d) panel_[d] = query[d] / gains[d];
          query = panel_;
        }
        const int at = head * task_.rows + row;
        UnitOf(queries_, at) = task_.scale * Quantize(query, task_.head_dim, queries_.row(at));
      }
    }
  }

  // scores[i][j] = SiLU(scale · queries[i] · K[j] + bias), for each panel of keys that row i can
  // see.
  void Score(const KeyBlock& block, int head, Lookahead& ahead) {
    const Matrix queries = queries_.From(head * task_.rows);
    const Matrix scores = scores_.From(head * task_.rows);
    const size_t offset = head * task_.head_dim * ElementBytes(task_.kv.dtype);
    const bool biased = task_.bias != nullptr;
    const float* const gains = From(task_.gains.keys, head * task_.head_dim);
    StartScores(task_, block, head, scores);
    Tile tile;
    float key_units[kPanelColumns];
    for (int key = 0; key < block.size; key += kPanelColumns) {
      if (gains == nullptr && task_.kv.dtype == DType::kBf16 &&
          task_.head_dim % kPanelColumns == 0) {
        PackBf16Keys(block.keys + key, offset, task_.head_dim, InPacking(ahead), panel_, key_units);
      } else {
        WithType(task_.kv.dtype, [&](auto type) HWY_ATTR {
          PackKeys<type()>(block.keys + key, offset, task_.head_dim, gains, panel_, key_units);
        });
      }
      for (int row = std::max(0, block.position + key - task_.first_position); row < task_.rows;) {
        const int height = NextTileRows(task_.rows - row, kPairTileRows);
        MultiplyPairs(queries.From(row), height, panel_, task_.head_dim, InTiles(ahead), tile);
        for (int i = 0; i < height; ++i, ++row) {
          const Vector query_unit = hn::Set(kFloats, UnitOf(queries, row));
          for (int lane = 0; lane < kPanelColumns; lane += kLanes) {
            const Vector unit = hn::Mul(query_unit, hn::LoadU(kFloats, key_units + lane));
            const Vector product = hn::Mul(hn::Load(kFloats, tile.rows[i] + lane), unit);
            StoreScores(biased, product, scores.row(row) + key + lane);
          }
        }
      }
    }
  }

  // output[i] gains scores[i] · V.
  void Sum(const KeyBlock& block, int head, Lookahead& ahead) {
    const Matrix scores = scores_.From(head * task_.rows);
    const int first_column = head * task_.head_dim;
    const auto offset = [&](int column) {
      return task_.kv.value_offset() + column * ElementBytes(task_.kv.dtype);
    };
    ValueScales scales;
    WithType(task_.kv.dtype, [&](auto type) HWY_ATTR {
      ScaleValues<type()>(block, offset(first_column), task_.head_dim,
                          From(task_.gains.values, first_column), scales);
    });
    const int lead = task_.first_position - block.position;
    const auto visible = [&](int row) { return std::min(block.size, lead + row + 1); };
    const int first_row = std::max(0, -lead);
    for (int row = first_row; row < task_.rows; ++row) {
      // A tile runs as far as its last row sees.
      UnitOf(scores, row) = QuantizeScores(scores.row(row), task_.FirstKeyOf(row) - block.position,
                                           visible(row), visible(row + kPairTileRows - 1), scales);
    }

    Tile tile;
    const int end_column = first_column + task_.head_dim;
    for (int column = first_column; column < end_column; column += kPanelColumns) {
      const int columns = std::min(kPanelColumns, end_column - column);
      const float* const gains = From(task_.gains.values, column);
      WithType(task_.kv.dtype, [&](auto type) HWY_ATTR {
        PackValues<type()>(block, offset(column), columns, gains, scales, InPacking(ahead), panel_);
      });
      for (int row = first_row; row < task_.rows;) {
        const int height = NextTileRows(task_.rows - row, kPairTileRows);
        PrefetchResult(task_.output.From(row, column), height);
        MultiplyPairs(scores.From(row), height, panel_, visible(row + height - 1), InTiles(ahead),
                      tile);
        if (gains != nullptr) DivideColumns(gains, height, tile);
        for (int i = 0; i < height; ++i, ++row) {
          const Vector unit = hn::Set(kFloats, UnitOf(scores, row));
          AddToOutput(hn::Mul(hn::Load(kFloats, tile.rows[i]), unit),
                      hn::Mul(hn::Load(kFloats, tile.rows[i] + kLanes), unit), columns,
                      /*replace=*/block.position == task_.key_begin,
                      task_.output.row(row) + column);
        }
      }
    }
  }

 private:
  // Memory is fetched during whichever takes longer.
  Lookahead& InPacking(Lookahead& ahead) { return task_.rows <= kPairTileRows ? ahead : idle_; }
  Lookahead& InTiles(Lookahead& ahead) { return task_.rows <= kPairTileRows ? idle_ : ahead; }

  // The gains from one of the task's columns on, or null if there are none.
  const float* From(const float* gains, int column) const {
    return gains == nullptr ? nullptr : gains + task_.first_head * task_.head_dim + column;
  }

  static float& UnitOf(Matrix matrix, int row) { return matrix.row(row)[matrix.stride - 1]; }

  // In place. The first `unseen` scores, and those from `visible` up to `end`, become zeros, which
  // no V can spoil: its NaN is in its unit, and never in its integers.
  static HWY_INLINE float QuantizeScores(float* scores, int unseen, int visible, int end,
                                         const ValueScales& scales) {
    const auto weighted = [&](int i) HWY_ATTR {
      return hn::Mul(hn::Load(kFloats, scores + i * kLanes),
                     hn::Load(kFloats, scales.units + i * kLanes));
    };
    if (unseen <= 0 && visible == kKeyBlock)
      return QuantizeVectors(kKeyBlock / kLanes, weighted, scores);
    const auto masked = [&](int i) HWY_ATTR {
      const auto before = [&](int key) HWY_ATTR {
        return hn::FirstN(kFloats, std::clamp(key - i * kLanes, 0, kLanes));
      };
      return hn::IfThenElseZero(hn::AndNot(before(unseen), before(visible)), weighted(i));
    };
    return QuantizeVectors(RoundUp(end, kPanelColumns) / kLanes, masked, scores);
  }

  const AttentionTask& task_;
  const Matrix scores_;
  const Matrix queries_;
  float* const panel_;
  Lookahead idle_{{}, 0, 0};
};

inline void AttendInt16(const AttentionTask& task, float* scratch) {
  Int16Attention attention(task, scratch);
  attention.QuantizeQueries();
  ForEachKeyBlock(
      task,
      [&](const KeyBlock& block, int head, Lookahead& ahead)
          HWY_ATTR { attention.Score(block, head, ahead); },
      [&](const KeyBlock& block, int head, Lookahead& ahead)
          HWY_ATTR { attention.Sum(block, head, ahead); });
}

}  // namespace reckv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
