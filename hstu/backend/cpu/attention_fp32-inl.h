// Attention over pages, a block of keys at a time. Both of its products have one form: widen a
// panel of K or V from its pages into L1, then pass every query's row over that panel.
#if defined(RECKV_CPU_ATTENTION_FP32_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef RECKV_CPU_ATTENTION_FP32_INL_H_
#undef RECKV_CPU_ATTENTION_FP32_INL_H_
#else
#define RECKV_CPU_ATTENTION_FP32_INL_H_
#endif

#include <algorithm>

#include "hstu/backend/cpu/key_block-inl.h"

HWY_BEFORE_NAMESPACE();
namespace reckv::cpu::HWY_NAMESPACE {

// panel[j] = `columns` elements at `offset` from the block's key j, then zeros.
template <DType kType>
HWY_NOINLINE void WidenValues(const KeyBlock& block, size_t offset, int columns, Lookahead& ahead,
                              float* panel) {
  std::byte padded[kPanelColumns * ElementBytes(kType)] = {};
  Lookahead::Metronome metronome(ahead, kWidenRows);
  for (int j = 0; j < block.size; ++j) {
    metronome.Tick();
    const std::byte* values = block.keys[j] + offset;
    if (HWY_UNLIKELY(columns < kPanelColumns)) {
      std::memcpy(padded, values, columns * ElementBytes(kType));
      values = padded;
    }
    hn::Store(LoadWide<kType>(values, 0), kFloats, panel + j * kPanelColumns);
    hn::Store(LoadWide<kType>(values, kLanes), kFloats, panel + j * kPanelColumns + kLanes);
  }
}

HWY_INLINE void ApplyWindow(const AttentionTask& task, const KeyBlock& block, Matrix scores) {
  for (int row = 0; task.window > 0 && row < task.rows; ++row) {
    std::fill_n(scores.row(row), std::clamp(task.FirstKeyOf(row) - block.position, 0, block.size),
                0.0F);
  }
}

// scores[i][j] = SiLU(scale · queries[i] · K[j] + bias), for the panel of keys from `key` on.
inline void ScorePanel(const AttentionTask& task, const KeyBlock& block, int key, int head,
                       Lookahead& ahead, float* panel, Matrix scores) {
  const Vector scale = hn::Set(kFloats, task.scale);
  const Matrix queries = task.queries.From(0, head * task.head_dim);
  const size_t offset = head * task.head_dim * ElementBytes(task.kv.dtype);
  const bool biased = task.bias != nullptr;
  WithType(task.kv.dtype, [&](auto type) HWY_ATTR {
    WidenKeys<type()>(block.keys + key, offset, task.head_dim, ahead, panel);
  });
  Tile tile;
  for (int row = std::max(0, block.position + key - task.first_position); row < task.rows;) {
    const int height = NextTileRows(task.rows - row);
    MultiplyTile(FloatProduct<DType::kFp32>(), queries.From(row), height, panel, task.head_dim,
                 ahead, tile);
    for (int i = 0; i < height; ++i, ++row) {
      for (int lane = 0; lane < kPanelColumns; lane += kLanes) {
        const Vector product = hn::Mul(hn::Load(kFloats, tile.rows[i] + lane), scale);
        StoreScores(biased, product, scores.row(row) + key + lane);
      }
    }
  }
}

// output[i] gains scores[i] · V. On the diagonal a tile stops at its first row's last key, and each
// row then goes on alone. Multiplying by a mask of zeros would let a later token's NaN in.
inline void SumBlock(const AttentionTask& task, const KeyBlock& block, int head, Lookahead& ahead,
                     float* panel, Matrix scores) {
  ApplyWindow(task, block, scores);
  const int lead = task.first_position - block.position;
  const auto visible = [&](int row) { return std::min(block.size, lead + row + 1); };
  const bool first_block = block.position == task.key_begin;
  const int end_column = (head + 1) * task.head_dim;
  Tile tile;
  for (int column = head * task.head_dim; column < end_column; column += kPanelColumns) {
    const int columns = std::min(kPanelColumns, end_column - column);
    const size_t offset = task.kv.value_offset() + column * ElementBytes(task.kv.dtype);
    WithType(task.kv.dtype, [&](auto type) HWY_ATTR {
      WidenValues<type()>(block, offset, columns, ahead, panel);
    });
    for (int row = std::max(0, -lead); row < task.rows;) {
      const int height = NextTileRows(task.rows - row);
      const int shared = visible(row);
      tile.result = task.output.From(row, column);
      MultiplyTile(FloatProduct<DType::kFp32>(), scores.From(row), height, panel, shared, ahead,
                   tile);
      for (int i = 0; i < height; ++i, ++row) {
        Vector first = hn::Load(kFloats, tile.rows[i]);
        Vector second = hn::Load(kFloats, tile.rows[i] + kLanes);
        int key = shared;
        // A NaN may have come from before the window, through a score of zero. Start again there.
        if (const int unseen = task.FirstKeyOf(row) - block.position;
            unseen > 0 &&
            !hn::AllTrue(kFloats, hn::And(hn::Eq(first, first), hn::Eq(second, second)))) {
          first = second = hn::Zero(kFloats);
          key = unseen;
        }
        for (const int end = visible(row); key < end; ++key) {
          const Vector score = hn::Set(kFloats, scores.row(row)[key]);
          const float* const line = panel + key * kPanelColumns;
          first = hn::MulAdd(score, hn::Load(kFloats, line), first);
          second = hn::MulAdd(score, hn::Load(kFloats, line + kLanes), second);
        }
        AddToOutput(first, second, columns, first_block, task.output.row(row) + column);
      }
    }
  }
}

inline void AttendFp32(const AttentionTask& task, float* scratch) {
  const Matrix scores{scratch, Matrix::StrideFor(kKeyBlock)};
  float* const panel = scores.row(task.rows * task.heads);
  ForEachKeyBlock(
      task, scores, (LineWork(task.rows) + kWidenRows) * task.head_dim,
      [&](const KeyBlock& block, int key, int head, Lookahead& ahead) HWY_ATTR {
        ScorePanel(task, block, key, head, ahead, panel, scores.From(head * task.rows));
      },
      [&](const KeyBlock& block, int head, Lookahead& ahead)
          HWY_ATTR { SumBlock(task, block, head, ahead, panel, scores.From(head * task.rows)); });
}

}  // namespace reckv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
