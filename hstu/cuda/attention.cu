// HSTU attention over pages: the sum over keys of SiLU(scale q.k + bias) v. A launch has as many
// blocks as the GPU holds at once. Each takes one head of one AttentionTile after another, and
// writes their partial sums.
#include <type_traits>

#include "device/cuda/kernel_tools.cuh"
#include "hstu/cuda/uvqk.cuh"

namespace reckv::cuda {
namespace {

// Calls `visit` with the tile and the head of each of this block's items, until it gives true.
template <typename Visit>
__device__ void ForEachItem(const AttentionArgs& args, Visit visit) {
  for (int round = 0;;) {
    const int item = ItemOfBlock(round, blockIdx.x, gridDim.x);
    if (item >= args.pass->tile_counts[args.schedule] * args.dims.heads) return;
    const AttentionTile tile = args.pass->tiles[args.schedule][item / args.dims.heads];
    if (visit(tile, item % args.dims.heads)) ++round;
  }
}

// The first key that the tile's row `query` sees.
__device__ int FirstKey(const Scoring& scoring, const AttentionTile& tile, int query) {
  return scoring.window > 0
             ? max(tile.first_position + (tile.candidates ? 0 : query) - scoring.window, 0)
             : 0;
}

// From the product of a tile's row and a key that it may see, to that key's weight over `divisor`.
__device__ float BiasedWeight(const AttentionArgs& args, const AttentionTile& tile, int head,
                              int query, int key, float product, float divisor = 1) {
  const Scoring& scoring = args.scoring;
  if (key < FirstKey(scoring, tile, query)) return 0;
  const int distance = tile.first_position + (tile.candidates ? 0 : query) - key;
  float bias = BiasAt(scoring.by_distance, head, distance);
  if (scoring.by_bucket.values != nullptr) {
    const int64_t gap = args.sources[tile.first_row + query].query_time -
                        args.pass->key_times[tile.first_time + key];
    int bucket = 0;
    for (int end = scoring.by_bucket.columns - 1; bucket < end;) {
      const int middle = (bucket + end) / 2;
      const bool reached = scoring.bucket_bounds[middle] <= (gap < 0 ? -gap : gap);
      bucket = reached ? middle + 1 : bucket;
      end = reached ? end : middle;
    }
    bias += BiasAt(scoring.by_bucket, head, bucket);
  }
  return Silu(product * scoring.scale + bias, divisor);
}

// The fused kernel. Each of four warps owns 16 queries, and keeps their scores and sums in
// registers. Q, one tile of K and one of V sit in shared memory; V is fetched while the scores are
// computed, and the next K while they are applied.
//
// Tensor cores can spoil a sum that should be finite in two ways. They multiply a masked key's V by
// a weight of 0, which gives NaN if that V is not finite. And they take weights in the model's
// type, which fp16 may not hold. Both are rare and leave a sum that is not finite, so the kernel
// looks only at an item's sums, and then makes another attempt at it with more care.

constexpr int kWarpQueries = 16;
constexpr int kThreads = kTileQueries / kWarpQueries * kWarp;
constexpr int kChunk = 8;  // Elements in the 16 bytes that cp.async and ldmatrix deal in.
static_assert(kTileQueries == kTileKeys, "Q, K and V share one tile type");

template <typename T, int D>
struct SharedTile {
  // The spare chunk puts the eight rows of an ldmatrix in different banks.
  T at[kTileKeys][D + kChunk];
};

template <typename T, int D>
struct SharedTiles {
  SharedTile<T, D> q, k, v;
};
static_assert(sizeof(SharedTiles<Bf16, 256>) <= 99 * 1024, "the limit of sm_86, sm_89 and sm_120");

// The rows of a tile that this thread helps to fetch. Neighbouring threads share a row, so that a
// warp reads whole 128-byte lines.
template <int D>
struct Fetch {
  static constexpr int kThreadsPerRow = D / kChunk < 8 ? D / kChunk : 8;
  static constexpr int kRowsAtOnce = kThreads / kThreadsPerRow;
  static constexpr int kRows = kTileKeys / kRowsAtOnce;

  static __device__ int TileRow(int i) { return i * kRowsAtOnce + threadIdx.x / kThreadsPerRow; }

  static __device__ Fetch Queries(const AttentionTile& tile) {
    Fetch fetch = {};
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      fetch.places[i] = TileRow(i) < tile.rows ? tile.first_row + TileRow(i) : -1;
    }
    return fetch;
  }

  // Free of branches, so that the loads from the page table overlap.
  static __device__ Fetch Keys(const int32_t* page_table, uint32_t page_size, int first_key,
                               int first_seen, int key_end) {
    Fetch fetch;
    fetch.page_rows = 2 * page_size;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int key = first_key + TileRow(i);
      const uint32_t real_key = min(key, key_end - 1);
      fetch.pages[i] = page_table[real_key / page_size];
      fetch.places[i] =
          key >= first_seen && key < key_end ? static_cast<int32_t>(real_key % page_size) : -1;
    }
    return fetch;
  }

  // Absent rows become zeros, which add nothing. Left as they were, they might hold a NaN.
  template <typename T>
  __device__ void Start(SharedTile<T, D>& to, const T* source, int source_stride) const {
    const int first_column = threadIdx.x % kThreadsPerRow * kChunk;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const bool present = places[i] >= 0;
      const int64_t row = present ? pages[i] * page_rows + places[i] : 0;
      const T* from = source + row * source_stride + first_column;
#pragma unroll
      for (int column = 0; column < D; column += kThreadsPerRow * kChunk) {
        CopyAsync(&to.at[TileRow(i)][first_column + column], from + column, present);
      }
    }
  }

  int32_t page_rows;
  int32_t pages[kRows];
  int32_t places[kRows];  // In the page, or -1 past the end.
};

// The warp's 16 queries by 8 * kGroups columns, as mma spreads them: element i of a group is in row
// lane / 4 + 8 * (i / 2) and column lane % 4 * 2 + i % 2.
template <int kGroups>
struct Accumulators {
  float at[kGroups][4];
};
using Scores = Accumulators<kTileKeys / 8>;

template <typename T, int D>
__device__ void Score(const SharedTiles<T, D>& shared, int first_query, int lane, Scores& scores) {
#pragma unroll
  for (int dim = 0; dim < D; dim += 16) {
    uint32_t q[4];
    LoadMatrices(q, &shared.q.at[first_query + lane % 16][dim + lane / 16 * 8]);
#pragma unroll
    for (int key = 0; key < kTileKeys; key += 16) {
      uint32_t k[4];
      LoadMatrices(k, &shared.k.at[key + lane % 8 + lane / 16 * 8][dim + lane / 8 % 2 * 8]);
      Mma(T{}, scores.at[key / 8], q, k[0], k[1]);
      Mma(T{}, scores.at[key / 8 + 1], q, k[2], k[3]);
    }
  }
}

// Adds the share of V that weight(group, i) gives each element of the scores.
template <typename T, int D, typename Weight>
__device__ void AddValues(const SharedTile<T, D>& values, Weight weight, int lane,
                          Accumulators<D / 8>& sums) {
#pragma unroll
  for (int key = 0; key < kTileKeys; key += 16) {
    // Two groups of scores are already laid out as the A operand of the next product.
    uint32_t weights[4];
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const int group = key / 8 + pair / 2;
      weights[pair] = PackPair(T{}, weight(group, pair % 2 * 2), weight(group, pair % 2 * 2 + 1));
    }
#pragma unroll
    for (int dim = 0; dim < D; dim += 16) {
      uint32_t v[4];
      LoadMatricesTransposed(v, &values.at[key + lane % 16][dim + lane / 16 * 8]);
      Mma(T{}, sums.at[dim / 8], weights, v[0], v[1]);
      Mma(T{}, sums.at[dim / 8 + 1], weights, v[2], v[3]);
    }
  }
}

// Gives 0 if `value` and all that `mark` has taken in are finite, and otherwise NaN.
__device__ float Marked(float mark, float value) { return fmaf(value, 0, mark); }

// Replaces each row of V that is not finite by zeros, and that key's scores by NaN, which the mask
// keeps from the queries that do not see it. Every thread of the block must call this.
template <typename T, int D>
__device__ void MoveNonFiniteValuesToScores(SharedTile<T, D>& values, int first_query, int lane,
                                            Scores& scores) {
  // Two lanes share a row. They lie in V as they do in Q, so this keeps no more registers.
  T* const chunks = &values.at[first_query + lane % 16][lane / 16 * 8];
  float mark = 0;
#pragma unroll 1
  for (int dim = 0; dim < D; dim += 16) {
    for (const float value : Load<kChunk>(chunks + dim).at) mark = Marked(mark, value);
  }
  mark += __shfl_xor_sync(0xFFFFFFFF, mark, 16);
#pragma unroll 1
  for (int dim = 0; dim < D && mark != 0; dim += 16) Store(Floats<kChunk>{}, chunks + dim);
  // The spare chunk takes the mark to the other warps.
  if (lane < 16) Narrow(mark, chunks[D]);
  __syncthreads();  // V has its marks, and is finite.
#pragma unroll
  for (int group = 0; group < kTileKeys / 8; ++group) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scores.at[group][i] += Widen(values.at[group * 8 + lane % 4 * 2 + i % 2][D]);
    }
  }
}

// One attempt at an item, as one lane sees it. Each after the first sets aside what is not finite
// in V. For fp16, each after the second also shrinks the weights of the rows that still failed.
template <typename T>
struct Attempt {
  static constexpr bool kShrinks = std::is_same_v<T, Fp16>;
  // Two steps bring any product of a Q and a K, which is under 2^40, into fp16's range.
  static constexpr float kShrinkStep = 0x1p14F;
  static constexpr int kLast = kShrinks ? 3 : 1;

  // Prepares the next attempt, or gives false if `sums` are final. Every thread of the block must
  // call this, and all get the same answer.
  template <int kGroups>
  __device__ bool Retry(const Accumulators<kGroups>& sums) {
    if (number == kLast) return false;
    float marks[2] = {};
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
#pragma unroll
      for (int i = 0; i < 4; ++i) marks[i / 2] = Marked(marks[i / 2], sums.at[group][i]);
    }
    if (__syncthreads_or(marks[0] + marks[1] != 0) == 0) return false;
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

template <typename T>
__device__ T* PartialSum(const AttentionArgs& args, const AttentionTile& tile, int query) {
  return static_cast<T*>(args.partials) +
         (tile.first_partial + int64_t{query} * tile.splits) * args.dims.width;
}

// A lane holds two columns of each group, so as floats the four lanes of a row fill a 32-byte
// sector. To do so in bf16, neighbours swap until each holds four columns of one group.
template <typename T, int D>
__device__ void StoreSums(const AttentionArgs& args, const AttentionTile& tile, int head,
                          int first_query, int lane, const Accumulators<D / 8>& sums,
                          const float (&divisors)[2]) {
  const bool odd = lane % 2 == 1;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = first_query + lane / 4 + half * 8;
    const int real_query = min(query, tile.rows - 1);
    const float factor =
        args.sources[tile.first_row + real_query].attention_factor * divisors[half];
    if constexpr (std::is_same_v<T, Fp16>) {
      if (query != real_query) continue;
      float* out = PartialSum<float>(args, tile, query) + head * D + lane % 4 * 2;
#pragma unroll
      for (int group = 0; group < D / 8; ++group) {
        const float* pair = sums.at[group] + half * 2;
        Store(Floats<2>{{pair[0] * factor, pair[1] * factor}}, out + group * 8);
      }
    } else {
      T* out = PartialSum<T>(args, tile, real_query) + head * D + lane % 2 * 8 + lane % 4 / 2 * 4;
#pragma unroll
      for (int group = 0; group < D / 8; group += 2) {
        const auto pair = [&](const float(&at)[4]) {
          return PackPair(T{}, at[half * 2] * factor, at[half * 2 + 1] * factor);
        };
        const uint32_t first = pair(sums.at[group]);
        const uint32_t second = pair(sums.at[group + 1]);
        const uint32_t theirs = __shfl_xor_sync(0xFFFFFFFF, odd ? first : second, 1);
        if (query != real_query) continue;
        *reinterpret_cast<Packed<uint32_t, 2>*>(out + group * 8) = {
            {odd ? theirs : first, odd ? second : theirs}};
      }
    }
  }
}

// Stores the item's sums, or gives false if it needs another attempt. One call may follow another
// at once: after the last barrier only V is read, and the next V is fetched after a barrier.
template <typename T, int D, bool kPlain>
__device__ bool AttendFused(const AttentionArgs& args, const AttentionTile& tile, int head,
                            Attempt<T>& attempt) {
  auto& shared = *reinterpret_cast<SharedTiles<T, D>*>(SharedMemory());
  const int width = args.dims.width;
  const int head_begin = head * D;
  const int lane = threadIdx.x % kWarp;
  const int first_query = threadIdx.x / kWarp * kWarpQueries;
  const bool has_queries = first_query < tile.rows;  // A warp without any still fetches.
  const T* queries =
      static_cast<const T*>(args.uvqk) + PartOffset(args.dims, 0, kPartQ) + head_begin;
  const int32_t page_size = args.pass->page_size;
  const int32_t* page_table = args.pass->page_table + tile.first_page;
  const T* keys = reinterpret_cast<const T*>(args.pass->pages.at(args.layer)) + head_begin;
  const T* values = keys + int64_t{page_size} * width;

  Fetch<D>::Queries(tile).Start(shared.q, queries, kParts * width);
  const int first_seen =
      kPlain ? 0 : FirstKey(args.scoring, tile, 0);  // Earlier ones may be in no page.
  Fetch<D> fetch = Fetch<D>::Keys(page_table, page_size, tile.key_begin, first_seen, tile.key_end);
  fetch.Start(shared.k, keys, width);

  Accumulators<D / 8> sums = {};
  for (int key = tile.key_begin; key < tile.key_end; key += kTileKeys) {
    WaitForCopies();  // K
    __syncthreads();  // K is whole, and nobody still reads the last V.
    fetch.Start(shared.v, values, width);
    fetch = Fetch<D>::Keys(page_table, page_size, key + kTileKeys, first_seen, tile.key_end);
    Scores scores = {};
    if (has_queries) Score(shared, first_query, lane, scores);

    WaitForCopies();  // V
    __syncthreads();  // V is whole, and nobody still reads K.
    if (key + kTileKeys < tile.key_end) fetch.Start(shared.k, keys, width);
    if (attempt.number > 0) MoveNonFiniteValuesToScores(shared.v, first_query, lane, scores);
    // The warp's first query sees keys up to its position, and each later query one more.
    const int lane_reach = tile.first_position + first_query - key + lane / 4 - lane % 4 * 2;
    const auto weight = [&](int group, int i) {
      const bool visible = group * 8 + i % 2 - i / 2 * 8 <= lane_reach;
      const float product = scores.at[group][i];
      const float divisor = attempt.divisors[i / 2];
      if constexpr (kPlain) {
        const float unmasked = Silu(product * args.scoring.scale, divisor);
        return visible ? unmasked : 0.0F;
      } else {
        const int query = first_query + lane / 4 + i / 2 * 8;
        const int at = key + group * 8 + lane % 4 * 2 + i % 2;
        const bool real = visible && query < tile.rows && at < tile.key_end;
        return real ? BiasedWeight(args, tile, head, query, at, product, divisor) : 0.0F;
      }
    };
    if (has_queries) AddValues(shared.v, weight, lane, sums);
  }
  if (attempt.Retry(sums)) return false;
  if (has_queries) StoreSums<T, D>(args, tile, head, first_query, lane, sums, attempt.divisors);
  attempt = {};
  return true;
}

template <typename T, int D, bool kPlain>
__global__ void __launch_bounds__(kThreads) FusedAttentionKernel(const AttentionArgs args) {
  Attempt<T> attempt;
  ForEachItem(args, [&](const AttentionTile& tile, int head) {
    return AttendFused<T, D, kPlain>(args, tile, head, attempt);
  });
}

// The simple kernel: a warp for each query. Its lanes score 32 keys, one each, and then share out
// the columns of V.

constexpr int kSimpleWarps = 4;

struct ScoredKeys {
  float weights[kWarp];
  int32_t slots[kWarp];
};

template <typename T>
__device__ void AttendSimply(const AttentionArgs& args, const AttentionTile& tile, int head) {
  const int query = blockIdx.y * kSimpleWarps + threadIdx.x / kWarp;
  if (query >= tile.rows) return;
  ScoredKeys& scored = reinterpret_cast<ScoredKeys*>(SharedMemory())[threadIdx.x / kWarp];
  const int lane = threadIdx.x % kWarp;
  const int head_dim = args.dims.head_dim;
  const int head_begin = head * head_dim;
  const int64_t width = args.dims.width;
  const T* q = static_cast<const T*>(args.uvqk) +
               PartOffset(args.dims, tile.first_row + query, kPartQ) + head_begin;
  const PassView& pass = *args.pass;
  const T* keys = reinterpret_cast<const T*>(pass.pages.at(args.layer)) + head_begin;
  const T* values = keys + pass.page_size * width;
  const float factor = args.sources[tile.first_row + query].attention_factor;
  float* out = PartialSum<float>(args, tile, query) + head_begin;
  const int key_end = min(tile.key_end, tile.first_position + query + 1);

  for (int dim = lane; dim < head_dim; dim += kWarp) out[dim] = 0;
  for (int first_key = max(tile.key_begin, FirstKey(args.scoring, tile, query));
       first_key < key_end; first_key += kWarp) {
    const int count = min(kWarp, key_end - first_key);
    if (lane < count) {
      const int32_t slot =
          KeySlot(pass.page_table + tile.first_page, pass.page_size, first_key + lane);
      float score = 0;
      for (int dim = 0; dim < head_dim; ++dim) {
        score += Widen(q[dim]) * Widen(keys[slot * width + dim]);
      }
      scored.weights[lane] = BiasedWeight(args, tile, head, query, first_key + lane, score);
      scored.slots[lane] = slot;
    }
    __syncwarp();
    for (int dim = lane; dim < head_dim; dim += kWarp) {
      float sum = 0;
      for (int i = 0; i < count; ++i) {
        sum += scored.weights[i] * Widen(values[scored.slots[i] * width + dim]);
      }
      out[dim] += sum * factor;
    }
    __syncwarp();
  }
}

template <typename T>
__global__ void SimpleAttentionKernel(const AttentionArgs args) {
  ForEachItem(args, [&](const AttentionTile& tile, int head) {
    AttendSimply<T>(args, tile, head);
    return true;
  });
}

struct FusedKernel {
  void (*function)(AttentionArgs) = nullptr;
  int shared_bytes = 0;
};

template <typename T, int D>
FusedKernel FusedKernelFor(bool plain) {
  return {plain ? FusedAttentionKernel<T, D, true> : FusedAttentionKernel<T, D, false>,
          sizeof(SharedTiles<T, D>)};
}

template <typename T>
FusedKernel FindFusedKernel(int head_dim, bool plain) {
  switch (head_dim) {
    case 32:
      return FusedKernelFor<T, 32>(plain);
    case 64:
      return FusedKernelFor<T, 64>(plain);
    case 128:
      return FusedKernelFor<T, 128>(plain);
    case 256:
      return FusedKernelFor<T, 256>(plain);
    default:
      return {};
  }
}

FusedKernel FindFusedKernel(const Dimensions& dims, bool plain) {
  if (dims.dtype == DType::kFp32) return {};
  return dims.dtype == DType::kBf16 ? FindFusedKernel<Bf16>(dims.head_dim, plain)
                                    : FindFusedKernel<Fp16>(dims.head_dim, plain);
}

}  // namespace

bool HasFusedAttention(const Dimensions& dims) {
  return FindFusedKernel(dims, true).function != nullptr;
}

cudaError_t PrepareFusedAttention(const Dimensions& dims, bool plain, int* occupancy) {
  const FusedKernel kernel = FindFusedKernel(dims, plain);
  const cudaError_t error = cudaFuncSetAttribute(
      kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize, kernel.shared_bytes);
  if (error != cudaSuccess) return error;
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(occupancy, kernel.function, kThreads,
                                                       kernel.shared_bytes);
}

cudaError_t LaunchFusedAttention(const AttentionArgs& args, int blocks, cudaStream_t stream) {
  const FusedKernel kernel = FindFusedKernel(args.dims, args.scoring.plain());
  return Launch(kernel.function, blocks, kThreads, kernel.shared_bytes, stream, args);
}

cudaError_t LaunchSimpleAttention(const AttentionArgs& args, int blocks, cudaStream_t stream) {
  const dim3 grid(blocks, kTileQueries / kSimpleWarps);
  return WithElement(args.dims.dtype, [&](auto element) {
    return Launch(SimpleAttentionKernel<decltype(element)>, grid, kSimpleWarps * kWarp,
                  kSimpleWarps * sizeof(ScoredKeys), stream, args);
  });
}

}  // namespace reckv::cuda
