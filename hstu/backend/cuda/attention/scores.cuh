// What the fused kernel does between its two products, and after the last. Each warp owns 16
// queries, and keeps their scores and sums in registers.
//
// Tensor cores can spoil a sum that should be finite in two ways. They multiply a masked key's V by
// a weight of 0, which gives NaN if that V is not finite. And they take weights in the model's
// type, which fp16 may not hold. Both are rare and leave a sum that is not finite, so the kernel
// looks only at an item's sums, and then makes another attempt at it with more care.
#pragma once

#include <type_traits>

#include "hstu/backend/cuda/attention/tiles.cuh"

namespace reckv::cuda {

// The warp's 16 queries by kColumns, as mma spreads them. Element i of a group of 8 columns is in
// the row LaneQuery(i / 2), and i % 2 columns after LaneColumn().
template <int kColumns>
struct Accumulators {
  // Calls visit(element, half, column), with the column less LaneColumn().
  template <typename Visit>
  __device__ void ForEach(Visit visit) {
#pragma unroll
    for (int group = 0; group < kColumns / 8; ++group) {
#pragma unroll
      for (int i = 0; i < 4; ++i) visit(at[group][i], i / 2, group * 8 + i % 2);
    }
  }

  float at[kColumns / 8][4];
};
__device__ inline int LaneQuery(int half) {
  return threadIdx.x / kWarp * kWarpQueries + threadIdx.x % kWarp / 4 + half * 8;
}
__device__ inline int LaneColumn() { return threadIdx.x % 4 * 2; }

// What a block shares about the keys of one step.
struct KeyNotes {
  int64_t times[kTileKeys];
  // Entry n is for the step's last key and the query n rows down, and so along each diagonal.
  float biases[kTileKeys + kTileQueries];
  float marks[kTileKeys];  // 0, or NaN if the key's V is not finite.
};

// A variant of scoring has two functions. In Note the block prepares a step, and after a
// barrier Score turns the step's products into scores.
struct WithoutBiases {
  template <int kKeys, typename T>
  static __device__ void Note(const AttentionArgs& /*args*/, const Item<T>& /*item*/, int /*key*/,
                              KeyNotes& /*notes*/) {}

  template <int kKeys, typename T>
  static __device__ void Score(const AttentionArgs& args, const Item<T>& /*item*/,
                               const KeyNotes& /*notes*/, Accumulators<kKeys>& scores) {
    scores.ForEach([&](float& score, int, int) { score *= args.scoring.scale; });
  }
};

struct WithBiases {
  // One load, unless the bounds are too dense for the cells.
  static __device__ float TimeBias(const Scoring& scoring, int head, int64_t gap) {
    const TimeCells& cells = scoring.by_time;
    const int32_t seconds = TimeCells::Clamped(gap);
    const TimeCell cell = cells.at[head * cells.head_stride + cells.IndexOf(seconds)];
    if (cell.crowd > 0)
      return SearchTimeBias(scoring, head, gap, cell.bound, cell.bound + cell.crowd);
    return seconds < cell.bound ? cell.before : cell.after;
  }

  template <int kKeys, typename T>
  static __device__ void Note(const AttentionArgs& args, const Item<T>& item, int key,
                              KeyNotes& notes) {
    static_assert(kThreads == sizeof(notes.biases) / sizeof(float));
    const int n = threadIdx.x;
    const int its_key = key + kKeys - 1 - n;
    float bias = BiasAt(args.scoring.by_distance, item.head, max(item.first_position - its_key, 0));
    if (args.scoring.by_bucket.values != nullptr && n < kKeys) {
      const int64_t time = args.pass->key_times[item.first_time + min(its_key, item.key_end - 1)];
      notes.times[kKeys - 1 - n] = time;
      // Candidates ask at one time, so one lookup serves them all.
      if (item.candidates) {
        bias += TimeBias(args.scoring, item.head,
                         TimeBetween(args.sources[item.first_row].query_time, time));
      }
    }
    notes.biases[n] = bias;
  }

  template <int kKeys, typename T>
  static __device__ void Score(const AttentionArgs& args, const Item<T>& item,
                               const KeyNotes& notes, Accumulators<kKeys>& scores) {
    scores.ForEach([&](float& score, int half, int column) {
      const int row = item.candidates ? 0 : LaneQuery(half);
      score = score * args.scoring.scale + notes.biases[row + kKeys - 1 - LaneColumn() - column];
    });
    if (args.scoring.by_bucket.values == nullptr || item.candidates) return;
    const auto time_of = [&](int half) {
      return args.sources[item.first_row + min(LaneQuery(half), item.rows - 1)].query_time;
    };
    const int64_t times[] = {time_of(0), time_of(1)};
    scores.ForEach([&](float& score, int half, int column) {
      score += TimeBias(args.scoring, item.head,
                        TimeBetween(times[half], notes.times[LaneColumn() + column]));
    });
  }
};

// Gives 0 if `value` and all that `mark` has taken in are finite, and otherwise NaN.
__device__ inline float Marked(float mark, float value) { return fmaf(value, 0, mark); }

// Replaces each row of V that is not finite by zeros, and that key's scores by NaN, which the mask
// keeps from the queries that do not see it. Every thread of the block must call this.
template <typename T, int kKeys, int D>
__device__ void MoveNonFiniteValuesToScores(SharedTile<T, kKeys, D>& values, KeyNotes& notes,
                                            Accumulators<kKeys>& scores) {
  if (const unsigned key = threadIdx.x; key < kKeys) {
    float mark = 0;
#pragma unroll 1
    for (int dim = 0; dim < D; dim += 4) {
      for (const float value : Load<4>(values.At(key, dim, 0)).at) mark = Marked(mark, value);
    }
#pragma unroll 1
    for (int dim = 0; dim < D && mark != 0; dim += 4) Store(Floats<4>{}, values.At(key, dim, 0));
    notes.marks[key] = mark;
  }
  __syncthreads();  // V has its marks, and is finite.
  scores.ForEach(
      [&](float& score, int, int column) { score += notes.marks[LaneColumn() + column]; });
}

// One attempt at an item, as one lane sees it. Each after the first sets aside what is not finite
// in V. For fp16, each after the second also shrinks the weights of the rows that still failed.
template <typename T>
struct Attempt {
  static constexpr bool kShrinks = std::is_same_v<T, Fp16>;
  // Two steps bring any product of a Q and a K, which is under 2^40, into fp16's range.
  static constexpr float kShrinkStep = 0x1p14F;
  static constexpr int kLast = kShrinks ? 3 : 1;

  // Prepares the next attempt, or gives false if `sums` are final. This is a barrier, and all
  // threads of the block get the same answer.
  template <int D>
  __device__ bool Retry(Accumulators<D>& sums) {
    float marks[2] = {};
    sums.ForEach([&](float sum, int half, int) { marks[half] = Marked(marks[half], sum); });
    if (__syncthreads_or(marks[0] + marks[1] != 0) == 0 || number == kLast) return false;
      // With V finite, a row fails in all its columns or in none, so its four lanes agree.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (kShrinks && number > 0 && marks[half] != 0) divisors[half] *= kShrinkStep;
    }
    ++number;
    return true;
  }

  int number = 0;
  float divisors[2] = {1, 1};  // These divide the weights of the lane's two rows.
};

// Turns the scores of the step from `key` into weights, with 0 for the keys that a row does not
// see. Keys past the item's end need no mask, since their V is zeros.
template <typename T, int kKeys>
__device__ void Weigh(const Scoring& scoring, const Item<T>& item, int key,
                      const Attempt<T>& attempt, Accumulators<kKeys>& scores) {
  const int lane_key = key + LaneColumn();
  const int first[] = {item.FirstKeyOf(LaneQuery(0), scoring) - lane_key,
                       item.FirstKeyOf(LaneQuery(1), scoring) - lane_key};
  const int last[] = {item.PositionOf(LaneQuery(0)) - lane_key,
                      item.PositionOf(LaneQuery(1)) - lane_key};
  scores.ForEach([&](float& score, int half, int column) {
    const float weight = Silu(score, attempt.divisors[half]);
    score = column >= first[half] && column <= last[half] ? weight : 0;
  });
}

// Two groups of weights are already laid out as the A operand of the next product.
template <typename T, int kKeys>
__device__ void PackWeights(const Accumulators<kKeys>& weights, int key, uint32_t (&operand)[4]) {
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    const float* const two = weights.at[key / 8 + pair / 2] + pair % 2 * 2;
    operand[pair] = PackPair(T{}, two[0], two[1]);
  }
}

// Attention's sums have no bound, so their type must have the range of a float. fp16 does not.
template <typename T>
inline constexpr DType kPartialType = std::is_same_v<T, Bf16> ? DType::kBf16 : DType::kFp32;

// A lane holds two columns of each group, so as floats the four lanes of a row fill a 32-byte
// sector. To do so in bf16, neighbours swap until each holds four columns of one group.
template <typename T, int D>
__device__ void StoreSums(const AttentionArgs& args, const Item<T>& item,
                          const Accumulators<D>& sums, const Attempt<T>& attempt) {
  const int lane = threadIdx.x % kWarp;
  const bool odd = lane % 2 == 1;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = LaneQuery(half);
    const int real_query = min(query, item.rows - 1);
    const float factor =
        args.sources[item.first_row + real_query].attention_factor * attempt.divisors[half];
    if constexpr (kPartialType<T> == DType::kFp32) {
      if (query != real_query) continue;
      float* out = item.template SumsOf<float>(query, args, D) + LaneColumn();
#pragma unroll
      for (int group = 0; group < D / 8; ++group) {
        const float* pair = sums.at[group] + half * 2;
        Store(Floats<2>{{pair[0] * factor, pair[1] * factor}}, out + group * 8);
      }
    } else {
      T* out = item.template SumsOf<T>(real_query, args, D) + lane % 2 * 8 + lane % 4 / 2 * 4;
      Packed<uint32_t, 2> fours[D / 16];
#pragma unroll
      for (int i = 0; i < D / 16; ++i) {
        const auto pair = [&](const float(&at)[4]) {
          return PackPair(T{}, at[half * 2] * factor, at[half * 2 + 1] * factor);
        };
        const uint32_t first = pair(sums.at[2 * i]);
        const uint32_t second = pair(sums.at[2 * i + 1]);
        const uint32_t theirs = __shfl_xor_sync(0xFFFFFFFF, odd ? first : second, 1);
        fours[i] = {{odd ? theirs : first, odd ? second : theirs}};
      }
      if (query != real_query) continue;
#pragma unroll
      for (int i = 0; i < D / 16; ++i)
        *reinterpret_cast<Packed<uint32_t, 2>*>(out + i * 16) = fours[i];
    }
  }
}

}  // namespace reckv::cuda
