// Linear layers over packed weights, with the bias and what follows it applied tile by tile.
#if defined(RECKV_CPU_LINEAR_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef RECKV_CPU_LINEAR_INL_H_
#undef RECKV_CPU_LINEAR_INL_H_
#else
#define RECKV_CPU_LINEAR_INL_H_
#endif

#include <algorithm>

#include "hstu/backend/cpu/pair_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace reckv::cpu::HWY_NAMESPACE {

// Stores the first `count` lanes of `value`, or all of them.
HWY_INLINE void StoreNarrowPart(DType dtype, Vector value, int count, std::byte* array) {
  if (HWY_LIKELY(count >= kLanes)) return StoreNarrow(dtype, value, array);
  alignas(float) std::byte lanes[kLanes * sizeof(float)];
  StoreNarrow(dtype, value, lanes);
  std::memcpy(array, lanes, count * ElementBytes(dtype));
}

// Calls store(row, column, value) for the tile's sums, scaled and with their bias.
template <CpuMath kMath, typename Store>
HWY_INLINE void ForEachValue(const LinearJob& job, const Tile& tile, int first_row, int rows,
                             int first_column, const Store& store) {
  const float* const row_units = job.input.units;
  const int columns = std::min(kPanelColumns, job.weights->outputs - first_column);
  for (int lane = 0; lane < columns; lane += kLanes) {
    const int column = first_column + lane;
    const Vector bias = hn::LoadU(kFloats, job.weights->bias + column);
    const Vector units = hn::LoadU(kFloats, job.weights->units + column);
    for (int i = 0, row = first_row; i < rows; ++i, ++row) {
      const Vector sum = hn::Load(kFloats, tile.rows[i] + lane);
      store(row, column,
            kMath == CpuMath::kInt16
                ? hn::MulAdd(hn::Mul(sum, units), hn::Set(kFloats, row_units[row]), bias)
                : hn::Add(sum, bias));
    }
  }
}

template <CpuMath kMath>
void FinishTile(const LinearJob& job, const Tile& tile, int first_row, int rows, int first_column) {
  const auto for_each_value = [&](const auto& store) HWY_ATTR {
    ForEachValue<kMath>(job, tile, first_row, rows, first_column, store);
  };
  // Copies, which no store can change.
  const Finish finish = job.finish;
  const Matrix output = job.output;
  std::byte* const* const narrow_rows = job.narrow_rows;
  const int outputs = job.weights->outputs;
  if (finish < Finish::kNarrow) {
    return for_each_value([&](int row, int column, Vector value) HWY_ATTR {
      float* const place = output.row(row) + column;
      if (finish == Finish::kSilu) value = Silu(value);
      if (finish == Finish::kAdd) value = hn::Add(value, hn::LoadU(kFloats, place));
      hn::StoreU(value, kFloats, place);
    });
  }
  WithType(job.narrow_dtype, [&](auto type) HWY_ATTR {
    for_each_value([&](int row, int column, Vector value) HWY_ATTR {
      StoreNarrowPart(type, finish == Finish::kNarrow ? value : Silu(value), outputs - column,
                      narrow_rows[row] + column * ElementBytes(type));
    });
  });
}

// The rows and one panel fit in L2 together, so a tile takes the whole depth in one go.
template <CpuMath kMath>
void Linear(const LinearJob& job, int panel_index, int first_row, int rows) {
  const PackedLinear& weights = *job.weights;
  const size_t panel_bytes = weights.panel_bytes;
  const std::byte* const panel = weights.panels + panel_index * panel_bytes;
  const PanelSurvey* const survey =
      weights.surveys != nullptr ? weights.surveys + panel_index : nullptr;
  const int lines = kMath == CpuMath::kInt16 ? PairLines(weights.inputs) : weights.inputs;

  const std::byte* const next = panel + panel_bytes;
  const size_t stream_bytes =
      std::min<size_t>(panel_bytes, weights.prefetch_end - next) / Lookahead::kStreams;
  const std::byte* streams[Lookahead::kStreams];
  for (size_t i = 0; i < std::size(streams); ++i) streams[i] = next + i * stream_bytes;
  Lookahead ahead(streams, stream_bytes, LineWork(rows) * static_cast<size_t>(lines));

  const int first_column = panel_index * kPanelColumns;
  Tile tile;
  for (int row = first_row, end = first_row + rows; row < end;) {
    const int height =
        kMath == CpuMath::kInt16 ? NextPairTileRows(end - row, survey) : NextTileRows(end - row);
    if (job.finish < Finish::kNarrow) tile.result = job.output.From(row, first_column);
    if constexpr (kMath == CpuMath::kInt16) {
      MultiplyPairs(job.input.From(row), height, panel, survey, weights.inputs, ahead, tile);
    } else {
      WithType(weights.dtype, [&](auto type) HWY_ATTR {
        MultiplyTile(FloatProduct<type()>(), job.input.rows.From(row), height, panel, lines, ahead,
                     tile);
      });
    }
    FinishTile<kMath>(job, tile, row, height, first_column);
    row += height;
  }
}

}  // namespace reckv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
