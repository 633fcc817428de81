// The fused attention kernel. Four warps share 64 queries. Q, one tile of K and one of V sit in
// shared memory; V is fetched while the scores are computed, and the next K while they are applied.
#include "hstu/backend/cuda/attention/scores.cuh"

namespace reckv::cuda {
namespace {

template <typename T, int D>
struct FusedShared {
  // Wide heads in fp32 leave less room for keys, both here and in the registers.
  static constexpr int kKeys = std::is_same_v<T, float> && D > 64 ? 4096 / D : kTileKeys;

  SharedTile<T, kTileQueries, D> q;
  SharedTile<T, kKeys, D> k, v;
  KeyNotes notes;
};

// Tensor cores keep 11 bits of a float. So each operand is split into those and the rest, and three
// products give 21.
template <typename T>
__device__ void MultiplyAdd(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (std::is_same_v<T, float>) {
    const auto high = [](uint32_t bits) { return bits & 0xFFFFE000; };
    const auto low = [&](uint32_t bits) {
      return __float_as_uint(__uint_as_float(bits) - __uint_as_float(high(bits)));
    };
    const uint32_t a_high[] = {high(a[0]), high(a[1]), high(a[2]), high(a[3])};
    const uint32_t a_low[] = {low(a[0]), low(a[1]), low(a[2]), low(a[3])};
    Mma(Tf32{}, sum, a_low, high(b0), high(b1));
    Mma(Tf32{}, sum, a_high, low(b0), low(b1));
    Mma(Tf32{}, sum, a_high, high(b0), high(b1));
  } else {
    Mma(T{}, sum, a, b0, b1);
  }
}

// ldmatrix takes a float for two elements, which gives the operands that tf32 wants.
template <typename T, int D, int kKeys>
__device__ void MultiplyKeys(FusedShared<T, D>& shared, Accumulators<kKeys>& products) {
  const unsigned lane = threadIdx.x % kWarp;
  const unsigned query = threadIdx.x / kWarp * kWarpQueries + lane % 16;
#pragma unroll
  for (int dim = 0; dim < D; dim += 2 * kChunk<T>) {
    uint32_t q[4];
    LoadMatrices(q, shared.q.At(query, dim, lane / 16 * kChunk<T>));
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      uint32_t k[4];
      LoadMatrices(k, shared.k.At(key + lane / 16 * 8 + lane % 8, dim, lane / 8 % 2 * kChunk<T>));
      MultiplyAdd<T>(products.at[key / 8], q, k[0], k[1]);
      MultiplyAdd<T>(products.at[key / 8 + 1], q, k[2], k[3]);
    }
  }
}

template <typename T, int D, int kKeys>
__device__ void AddValues(SharedTile<T, kKeys, D>& values, const Accumulators<kKeys>& weights,
                          Accumulators<D>& sums) {
  const unsigned lane = threadIdx.x % kWarp;
#pragma unroll
  for (int key = 0; key < kKeys; key += 16) {
    uint32_t operand[4];
    PackWeights<T>(weights, key, operand);
#pragma unroll
    for (int dim = 0; dim < D; dim += 16) {
      uint32_t v[4];
      LoadMatricesTransposed(v, values.At(key + lane % 16, dim, lane / 16 * 8));
      MultiplyAdd<T>(sums.at[dim / 8], operand, v[0], v[1]);
      MultiplyAdd<T>(sums.at[dim / 8 + 1], operand, v[2], v[3]);
    }
  }
}

// A lane has the weights of two neighbouring keys, where tf32 wants two that are four apart. The
// order of a sum is free, so the lane takes those two keys' V instead.
//
// Tensor cores truncate as they add, which over a long history would cost a float's last digits. So
// they sum only a few keys, and a rounded addition does the rest.
template <int D, int kKeys>
__device__ void AddValues(SharedTile<float, kKeys, D>& values, const Accumulators<kKeys>& weights,
                          Accumulators<D>& sums) {
  constexpr int kSummedKeys = kKeys == kTileKeys ? kKeys / 2 : kKeys;
#pragma unroll
  for (int first = 0; first < kKeys; first += kSummedKeys) {
#pragma unroll
    for (int dim = 0; dim < D; dim += 8) {
      float part[4] = {};
#pragma unroll
      for (int key = first; key < first + kSummedKeys; key += 8) {
        const auto w = [&](int i) { return __float_as_uint(weights.at[key / 8][i]); };
        const auto v = [&](int i) {
          return __float_as_uint(*values.At(key + LaneColumn() + i, dim, threadIdx.x % kWarp / 4));
        };
        MultiplyAdd<float>(part, {w(0), w(2), w(1), w(3)}, v(0), v(1));
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) sums.at[dim / 8][i] += part[i];
    }
  }
}

template <typename Variant, typename T, int D>
__device__ void SumFused(const AttentionArgs& args, const Item<T>& item, const Attempt<T>& attempt,
                         Accumulators<D>& sums) {
  auto& shared = *reinterpret_cast<FusedShared<T, D>*>(SharedMemory());
  constexpr int kKeys = FusedShared<T, D>::kKeys;
  using KeyFetch = Fetch<kKeys>;
  const int width = args.dims.width;
  const int head_dim = args.dims.head_dim;
  // A warp without queries still fetches.
  const bool has_queries = static_cast<int>(threadIdx.x / kWarp * kWarpQueries) < item.rows;

  Fetch<kTileQueries>::Queries(item).Start(shared.q, item.queries, kParts * width, head_dim);
  KeyFetch fetch = KeyFetch::Keys(item, args.scoring, item.key_begin);
  fetch.Start(shared.k, item.keys, width, head_dim);
  for (int key = item.key_begin; key < item.key_end; key += kKeys) {
    WaitForCopies();  // K
    __syncthreads();  // K is whole, and nobody still reads the last V or notes.
    fetch.Start(shared.v, item.values, width, head_dim);
    fetch = KeyFetch::Keys(item, args.scoring, key + kKeys);
    Variant::template Note<kKeys>(args, item, key, shared.notes);
    Accumulators<kKeys> scores = {};
    if (has_queries) MultiplyKeys(shared, scores);

    WaitForCopies();  // V
    __syncthreads();  // V is whole, and nobody still reads K.
    if (key + kKeys < item.key_end) fetch.Start(shared.k, item.keys, width, head_dim);
    if (attempt.number > 0) MoveNonFiniteValuesToScores(shared.v, shared.notes, scores);
    if (!has_queries) continue;
    Variant::Score(args, item, shared.notes, scores);
    Weigh(args.scoring, item, key, attempt, scores);
    AddValues(shared.v, scores, sums);
  }
}

template <typename T, int D, typename Variant>
__global__ void __launch_bounds__(kThreads, sizeof(T) * D <= 128 ? 3 : 2)
    FusedAttentionKernel(const AttentionArgs args) {
  Attempt<T> attempt;
  ForEachItem<T>(args, [&](const auto& read_item) {
    Accumulators<D> sums = {};
    SumFused<Variant>(args, read_item(), attempt, sums);
    if (attempt.Retry(sums)) return false;
    StoreSums(args, read_item(), sums, attempt);  // Reading it again spares registers meanwhile.
    attempt = {};
    return true;
  });
}

template <typename T, int D>
AttentionKernel FusedKernelFor() {
  static_assert(sizeof(FusedShared<T, D>) <= 99 * 1024, "the limit of sm_86, sm_89 and sm_120");
  return {.without_biases = FusedAttentionKernel<T, D, WithoutBiases>,
          .with_biases = FusedAttentionKernel<T, D, WithBiases>,
          .threads = kThreads,
          .shared_bytes = sizeof(FusedShared<T, D>),
          .partials = {kPartialType<T>, D}};
}

}  // namespace

std::optional<AttentionKernel> FusedAttention(const Dimensions& dims) {
  if (dims.head_dim > 256) return std::nullopt;
  return WithElement(dims.dtype, [&](auto element) {
    using T = decltype(element);
    if (dims.head_dim <= 32) return FusedKernelFor<T, 32>();
    if (dims.head_dim <= 64) return FusedKernelFor<T, 64>();
    return dims.head_dim <= 128 ? FusedKernelFor<T, 128>() : FusedKernelFor<T, 256>();
  });
}

}  // namespace reckv::cuda
