// Attention over pages, a block of keys at a time. Both of its products have one form: widen a
// panel of K or V from its pages into L1, then pass every query's row over that panel.
#if defined(RECKV_CPU_ATTENTION_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef RECKV_CPU_ATTENTION_INL_H_
#undef RECKV_CPU_ATTENTION_INL_H_
#else
#define RECKV_CPU_ATTENTION_INL_H_
#endif

#include <algorithm>
#include <cmath>

#include "hstu/cpu/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace reckv::cpu::HWY_NAMESPACE {

// Up to kKeyBlock neighbouring tokens.
struct KeyBlock {
  KeyBlock(const AttentionTask& task, int first_position)
      : position(first_position), size(std::clamp(task.key_end - first_position, 0, kKeyBlock)) {
    const size_t head_offset = task.first_head * task.head_dim * ElementBytes(task.kv.dtype);
    for (int index = 0; index < size;) {
      const int in_page = task.kv.page_size - (position + index) % task.kv.page_size;
      const std::byte* const first = task.kv.key(position + index) + head_offset;
      for (int i = 0; i < in_page && index < size; ++i) {
        keys[index++] = first + i * task.kv.token_bytes;
      }
    }
    // A panel always has all its columns. The spare ones repeat a key, and their scores go unused.
    if (size > 0) std::fill(keys + size, keys + RoundUp(size, kPanelColumns), keys[size - 1]);
  }

  std::span<const std::byte* const> pieces() const { return {keys, static_cast<size_t>(size)}; }

  int position;
  int size;
  const std::byte* keys[kKeyBlock];  // Where the first head's K starts, for each token.
};

// panel[d][j] = element d at `offset` from keys[j].
template <DType kType>
HWY_NOINLINE void WidenKeys(const std::byte* const* keys, size_t offset, int head_dim,
                            float* panel) {
  // bf16 is transposed in pairs, before it is widened, which halves the shuffles.
  constexpr bool kPairs = kType == DType::kBf16;
  constexpr int kStep = kPairs ? 2 * kLanes : kLanes;
  for (int half = 0; half < kPanelColumns; half += kLanes) {
    int d = 0;
    for (; d + kStep <= head_dim; d += kStep) {
      Vector square[kLanes];
      RECKV_UNROLL
      for (int j = 0; j < kLanes; ++j) {
        const std::byte* const key = keys[half + j] + offset;
        square[j] = kPairs ? LoadWide<DType::kFp32>(key, d / 2) : LoadWide<kType>(key, d);
      }
      Transpose(square);
      float* const lines = panel + d * kPanelColumns + half;
      RECKV_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if constexpr (kPairs) {
          hn::Store(WidenFirst(square[i]), kFloats, lines + 2 * i * kPanelColumns);
          hn::Store(WidenSecond(square[i]), kFloats, lines + (2 * i + 1) * kPanelColumns);
        } else {
          hn::Store(square[i], kFloats, lines + i * kPanelColumns);
        }
      }
    }
    for (; d < head_dim; ++d) {
      for (int j = half; j < half + kLanes; ++j) {
        panel[d * kPanelColumns + j] = LoadElement(kType, keys[j] + offset, d);
      }
    }
  }
}

// panel[j] = `columns` elements at `offset` from the block's key j, then zeros.
template <DType kType>
HWY_NOINLINE void WidenValues(const KeyBlock& block, size_t offset, int columns, float* panel) {
  std::byte padded[kPanelColumns * ElementBytes(kType)] = {};
  for (int j = 0; j < block.size; ++j) {
    const std::byte* values = block.keys[j] + offset;
    if (HWY_UNLIKELY(columns < kPanelColumns)) {
      std::memcpy(padded, values, columns * ElementBytes(kType));
      values = padded;
    }
    hn::Store(LoadWide<kType>(values, 0), kFloats, panel + j * kPanelColumns);
    hn::Store(LoadWide<kType>(values, kLanes), kFloats, panel + j * kPanelColumns + kLanes);
  }
}

// scores[i][j] = SiLU(queries[i] · K[j] / √head_dim), for each panel of keys that row i can see.
inline void ScoreBlock(const AttentionTask& task, const KeyBlock& block, int head, Lookahead& ahead,
                       float* panel, Matrix scores) {
  const Vector scale = hn::Set(kFloats, 1 / std::sqrt(static_cast<float>(task.head_dim)));
  const Matrix queries = task.queries.From(0, head * task.head_dim);
  const size_t offset = head * task.head_dim * ElementBytes(task.kv.dtype);
  Tile tile;
  for (int key = 0; key < block.size; key += kPanelColumns) {
    WithType(task.kv.dtype, [&](auto type) HWY_ATTR {
      WidenKeys<type()>(block.keys + key, offset, task.head_dim, panel);
    });
    for (int row = std::max(0, block.position + key - task.first_position); row < task.rows;) {
      const int height = NextTileRows(task.rows - row);
      MultiplyTile<DType::kFp32>(queries.From(row), height, panel, task.head_dim, ahead, tile);
      for (int i = 0; i < height; ++i, ++row) {
        for (int lane = 0; lane < kPanelColumns; lane += kLanes) {
          const Vector product = hn::Mul(hn::Load(kFloats, tile.rows[i] + lane), scale);
          hn::Store(Silu(product), kFloats, scores.row(row) + key + lane);
        }
      }
    }
  }
}

// output[i] gains scores[i] · V. On the diagonal a tile stops at its first row's last key, and each
// row then goes on alone. Multiplying by a mask of zeros would let a later token's NaN in.
inline void SumBlock(const AttentionTask& task, const KeyBlock& block, int head, Lookahead& ahead,
                     float* panel, Matrix scores) {
  const int lead = task.first_position - block.position;
  const auto visible = [&](int row) { return std::min(block.size, lead + row + 1); };
  const bool first_block = block.position == task.key_begin;
  const int end_column = (head + 1) * task.head_dim;
  Tile tile;
  for (int column = head * task.head_dim; column < end_column; column += kPanelColumns) {
    const int columns = std::min(kPanelColumns, end_column - column);
    const size_t offset = task.kv.value_offset() + column * ElementBytes(task.kv.dtype);
    WithType(task.kv.dtype,
             [&](auto type) HWY_ATTR { WidenValues<type()>(block, offset, columns, panel); });
    for (int row = std::max(0, -lead); row < task.rows;) {
      const int height = NextTileRows(task.rows - row);
      const int shared = visible(row);
      PrefetchResult(task.output.From(row, column), height);
      MultiplyTile<DType::kFp32>(scores.From(row), height, panel, shared, ahead, tile);
      for (int i = 0; i < height; ++i, ++row) {
        Vector first = hn::Load(kFloats, tile.rows[i]);
        Vector second = hn::Load(kFloats, tile.rows[i] + kLanes);
        for (int key = shared, end = visible(row); key < end; ++key) {
          const Vector score = hn::Set(kFloats, scores.row(row)[key]);
          const float* const line = panel + key * kPanelColumns;
          first = hn::MulAdd(score, hn::Load(kFloats, line), first);
          second = hn::MulAdd(score, hn::Load(kFloats, line + kLanes), second);
        }
        float* const output = task.output.row(row) + column;
        if (HWY_LIKELY(columns == kPanelColumns)) {
          if (!first_block) {
            first = hn::Add(first, hn::LoadU(kFloats, output));
            second = hn::Add(second, hn::LoadU(kFloats, output + kLanes));
          }
          hn::StoreU(first, kFloats, output);
          hn::StoreU(second, kFloats, output + kLanes);
        } else {  // The columns beyond belong to the next head.
          float* const sums = tile.rows[i];
          hn::Store(first, kFloats, sums);
          hn::Store(second, kFloats, sums + kLanes);
          for (int c = 0; c < columns; ++c) output[c] = first_block ? sums[c] : sums[c] + output[c];
        }
      }
    }
  }
}

inline void Attend(const AttentionTask& task, float* scratch) {
  const Matrix scores{scratch, Matrix::StrideFor(kKeyBlock)};
  float* const panel = scores.row(task.rows * task.heads);
  const size_t heads_bytes = task.heads * task.head_dim * ElementBytes(task.kv.dtype);
  for (KeyBlock block(task, task.key_begin); block.size > 0;) {
    const KeyBlock next(task, block.position + kKeyBlock);
    Lookahead values(block.pieces(), task.kv.value_offset(), heads_bytes);
    Lookahead next_keys(next.pieces(), 0, heads_bytes);
    for (int head = 0; head < task.heads; ++head) {
      ScoreBlock(task, block, head, values, panel, scores.From(head * task.rows));
    }
    for (int head = 0; head < task.heads; ++head) {
      SumBlock(task, block, head, next_keys, panel, scores.From(head * task.rows));
    }
    block = next;
  }
}

}  // namespace reckv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
