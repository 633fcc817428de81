// What attention does with its pages, whatever the arithmetic.
#if defined(RECKV_CPU_KEY_BLOCK_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef RECKV_CPU_KEY_BLOCK_INL_H_
#undef RECKV_CPU_KEY_BLOCK_INL_H_
#else
#define RECKV_CPU_KEY_BLOCK_INL_H_
#endif

#include <algorithm>

#include "hstu/backend/cpu/pair_bias.h"
#include "hstu/backend/cpu/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace reckv::cpu::HWY_NAMESPACE {

// Up to kKeyBlock neighbouring tokens.
struct KeyBlock {
  KeyBlock(const AttentionTask& task, int first_position, int end)
      : position(first_position), size(std::clamp(end - first_position, 0, kKeyBlock)) {
    const size_t head_offset = task.first_head * task.head_dim * ElementBytes(task.kv.dtype);
    for (int index = 0; index < size;) {
      const int in_page = task.kv.page_size - (position + index) % task.kv.page_size;
      const std::byte* const first = task.kv.key(position + index) + head_offset;
      for (int i = 0; i < in_page && index < size; ++i) {
        keys[index++] = first + i * task.kv.token_bytes;
      }
    }
    // Keys beyond every row's window may be in no page. Their scores become zeros.
    const int unseen = std::min(task.FirstKeyOf(0) - position, size - 1);
    if (unseen > 0) std::fill_n(keys, unseen, keys[unseen]);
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

// Adds the first `columns` of a line of sums to `output`, or with `replace` stores them. The
// columns beyond belong to the next head.
HWY_INLINE void AddToOutput(Vector first, Vector second, int columns, bool replace, float* output) {
  if (HWY_LIKELY(columns == kPanelColumns)) {
    if (!replace) {
      first = hn::Add(first, hn::LoadU(kFloats, output));
      second = hn::Add(second, hn::LoadU(kFloats, output + kLanes));
    }
    hn::StoreU(first, kFloats, output);
    hn::StoreU(second, kFloats, output + kLanes);
    return;
  }
  float sums[kPanelColumns];
  hn::StoreU(first, kFloats, sums);
  hn::StoreU(second, kFloats, sums + kLanes);
  for (int c = 0; c < columns; ++c) output[c] = replace ? sums[c] : sums[c] + output[c];
}

// Puts any biases where the scores will go.
HWY_INLINE void StartScores(const AttentionTask& task, const KeyBlock& block, int head,
                            Matrix scores) {
  if (task.bias != nullptr)
    task.bias->Fill(task, task.first_head + head, block.position, block.size, scores);
}

HWY_INLINE void StoreScores(bool biased, Vector products, float* scores) {
  if (biased) products = hn::Add(products, hn::Load(kFloats, scores));
  hn::Store(Silu(products), kFloats, scores);
}

// For each block of the task's keys, calls score(block, head, ahead) for every head, and then `sum`
// likewise. Each phase fetches what the next one will read.
template <typename Score, typename Sum>
HWY_INLINE void ForEachKeyBlock(const AttentionTask& task, const Score& score, const Sum& sum) {
  const size_t heads_bytes = task.heads * task.head_dim * ElementBytes(task.kv.dtype);
  KeyBlock block(task, task.key_begin, task.key_end);
  // Few rows would wait for each piece in turn. In order, the pieces arrive several times as fast.
  if (task.rows <= kTileRows) Lookahead(block.pieces(), 0, heads_bytes).Finish();
  while (block.position < task.key_end) {
    // The keys after this task's are likely to be the thread's next task.
    const KeyBlock next(task, block.position + kKeyBlock,
                        std::max(task.key_end, task.first_position));
    Lookahead values(block.pieces(), task.kv.value_offset(), heads_bytes);
    Lookahead next_keys(next.pieces(), 0, heads_bytes);
    for (int head = 0; head < task.heads; ++head) score(block, head, values);
    for (int head = 0; head < task.heads; ++head) sum(block, head, next_keys);
    block = next;
  }
}

}  // namespace reckv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
