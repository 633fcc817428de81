// Linear layers over packed weights, with the bias and what follows it applied tile by tile.
#if defined(RECKV_CPU_LINEAR_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef RECKV_CPU_LINEAR_INL_H_
#undef RECKV_CPU_LINEAR_INL_H_
#else
#define RECKV_CPU_LINEAR_INL_H_
#endif

#include <algorithm>

#include "hstu/backend/cpu/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace reckv::cpu::HWY_NAMESPACE {

// Stores the first `count` lanes of `value`, or all of them.
HWY_INLINE void StoreNarrowPart(DType dtype, Vector value, int count, std::byte* array) {
  if (HWY_LIKELY(count >= kLanes)) return StoreNarrow(dtype, value, array);
  alignas(float) std::byte lanes[kLanes * sizeof(float)];
  StoreNarrow(dtype, value, lanes);
  std::memcpy(array, lanes, count * ElementBytes(dtype));
}

template <CpuMath kMath>
void FinishTile(const LinearJob& job, const Tile& tile, int first_row, int rows, int first_column) {
  const int columns = std::min(kPanelColumns, job.weights->outputs - first_column);
  for (int lane = 0; lane < columns; lane += kLanes) {
    const int column = first_column + lane;
    const Vector bias = hn::LoadU(kFloats, job.weights->bias + column);
    for (int row = 0; row < rows; ++row) {
      Vector value = hn::Load(kFloats, tile.rows[row] + lane);
      if constexpr (kMath == CpuMath::kInt16) {
        value = hn::MulAdd(hn::Mul(value, hn::LoadU(kFloats, job.weights->units + column)),
                           hn::Set(kFloats, job.input.units[first_row + row]), bias);
      } else {
        value = hn::Add(value, bias);
      }
      if (job.finish >= Finish::kNarrow) {
        StoreNarrowPart(job.narrow_dtype, job.finish == Finish::kNarrow ? value : Silu(value),
                        columns - lane,
                        job.narrow_rows[first_row + row] + column * ElementBytes(job.narrow_dtype));
        continue;
      }
      float* const output = job.output.row(first_row + row) + column;
      if (job.finish == Finish::kSilu) value = Silu(value);
      if (job.finish == Finish::kAdd) value = hn::Add(value, hn::LoadU(kFloats, output));
      hn::StoreU(value, kFloats, output);
    }
  }
}

// The rows and one panel fit in L2 together, so a tile takes the whole depth in one go.
template <CpuMath kMath>
void Linear(const LinearJob& job, int panel_index, int first_row, int rows) {
  const PackedLinear& weights = *job.weights;
  const size_t panel_bytes = weights.panel_bytes;
  const std::byte* const panel = weights.panels + panel_index * panel_bytes;
  const std::byte* const next = panel + panel_bytes;
  Lookahead ahead({&next, 1}, 0, std::min<size_t>(panel_bytes, weights.prefetch_end - next));

  Tile tile;
  for (int row = first_row, end = first_row + rows; row < end;) {
    const int height =
        NextTileRows(end - row, kMath == CpuMath::kInt16 ? kPairTileRows : kTileRows);
    if (job.finish < Finish::kNarrow)
      PrefetchResult(job.output.From(row, panel_index * kPanelColumns), height);
    const Matrix input = job.input.rows.From(row);
    if constexpr (kMath == CpuMath::kInt16) {
      MultiplyPairs(input, height, panel, weights.inputs, ahead, tile);
    } else {
      WithType(weights.dtype, [&](auto type) HWY_ATTR {
        MultiplyTile<FloatProduct<type()>>(input, height, panel, weights.inputs, ahead, tile);
      });
    }
    FinishTile<kMath>(job, tile, row, height, panel_index * kPanelColumns);
    row += height;
  }
}

}  // namespace reckv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
