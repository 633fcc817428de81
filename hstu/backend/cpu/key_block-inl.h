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
    // Keys beyond every row's window may be in no page. Their scores become zeros.
    const int unseen = std::min(task.FirstKeyOf(0) - position, size - 1);
    if (unseen > 0) std::fill_n(keys, unseen, keys[unseen]);
    // A panel always has all its columns. The spare ones repeat a key, and their scores go unused.
    if (size > 0) std::fill(keys + size, keys + RoundUp(size, kPanelColumns), keys[size - 1]);
  }

  int position;
  int size;
  const std::byte* keys[kKeyBlock];  // Where the first head's K starts, for each token.
};

// Widening a line of a panel takes about as long as multiplying it by so many rows.
inline constexpr int kWidenRows = 4;

// panel[d][j] = element d at `offset` from keys[j].
template <DType kType>
HWY_NOINLINE void WidenKeys(const std::byte* const* keys, size_t offset, int head_dim,
                            Lookahead& ahead, float* panel) {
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
      ahead.Advance(kStep * kWidenRows / 2);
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

HWY_INLINE void StoreScores(bool biased, Vector products, float* scores) {
  if (biased) products = hn::Add(products, hn::Load(kFloats, scores));
  hn::Store(Silu(products), kFloats, scores);
}

// What one phase of attention fetches: the K or V of a task's heads, a run of tokens at a time.
class FetchList {
 public:
  static constexpr int kRun = 32;

  explicit FetchList(const AttentionTask& task)
      : piece_bytes_(task.heads * task.head_dim * ElementBytes(task.kv.dtype)) {}

  // Adds the run that starts at token `first`, if the block has that. Neighbouring tokens go to one
  // stream, since they lie side by side.
  void AddRun(const KeyBlock& block, int first, size_t offset) {
    constexpr int kStreams = Lookahead::kStreams;
    const int rounds = DivCeil(std::clamp(block.size - first, 0, kRun), kStreams);
    for (int round = 0; round < rounds; ++round) {
      for (int stream = 0; stream < kStreams; ++stream)
        pieces_[size_++] =
            block.keys[std::min(first + stream * rounds + round, block.size - 1)] + offset;
    }
  }

  Lookahead During(size_t work) const { return {{pieces_, size_}, piece_bytes_, work}; }

 private:
  size_t piece_bytes_;
  size_t size_ = 0;
  const std::byte* pieces_[2 * kKeyBlock];
};

// So many of a block's keys are fetched before it starts, and the others as far ahead of their use.
// Keys that came sooner would crowd the values out of L2.
inline constexpr int kEarlyKeys = 2 * FetchList::kRun;

inline FetchList EarlyKeys(const AttentionTask& task, const KeyBlock& block) {
  FetchList list(task);
  for (int key = 0; key < kEarlyKeys; key += FetchList::kRun) list.AddRun(block, key, 0);
  return list;
}

// For each block of the task's keys, puts any biases in `scores`, calls score(block, key, head,
// ahead) for each panel of keys and each head, and then sum(block, head, ahead) for each head.
// Either phase spends `panel_work` on a panel's worth of one head's keys.
template <typename Score, typename Sum>
HWY_INLINE void ForEachKeyBlock(const AttentionTask& task, Matrix scores, size_t panel_work,
                                const Score& score, const Sum& sum) {
  KeyBlock block(task, task.key_begin);
  if (!task.keys_fetched) EarlyKeys(task, block).During(1).Advance(1);
  for (bool last = false; !last;) {
    for (int head = 0; task.bias != nullptr && head < task.heads; ++head) {
      task.bias->Fill(task, task.first_head + head, block.position, block.size,
                      scores.From(head * task.rows));
    }
    const size_t work = task.heads * DivCeil(block.size, kPanelColumns) * panel_work;
    FetchList rest(task);
    for (int key = 0; key < block.size; key += FetchList::kRun) {
      rest.AddRun(block, key + kEarlyKeys, 0);
      rest.AddRun(block, key, task.kv.value_offset());
    }
    Lookahead in_scores = rest.During(work);
    for (int key = 0; key < block.size; key += kPanelColumns) {
      for (int head = 0; head < task.heads; ++head) score(block, key, head, in_scores);
    }

    last = block.position + kKeyBlock >= task.key_end;
    const bool leaves = last && task.next != nullptr;
    const AttentionTask& next_task = leaves ? *task.next : task;
    const KeyBlock next(next_task, leaves ? next_task.key_begin : block.position + kKeyBlock);
    const FetchList early = EarlyKeys(next_task, next);
    Lookahead in_sums = early.During(work);
    for (int head = 0; head < task.heads; ++head) sum(block, head, in_sums);
    block = next;
  }
}

}  // namespace reckv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
