// The simple attention kernel: a warp for each query. Its lanes score 32 keys, one each, and then
// share out the columns of V.
#include "hstu/backend/cuda/attention/item.cuh"

namespace reckv::cuda {
namespace {

constexpr int kSimpleWarps = 4;

struct ScoredKeys {
  float weights[kWarp];
  int32_t slots[kWarp];
};

template <typename T>
__device__ float BiasOf(const AttentionArgs& args, const Item<T>& item, int query, int key) {
  const Scoring& scoring = args.scoring;
  const float bias = BiasAt(scoring.by_distance, item.head, item.PositionOf(query) - key);
  if (scoring.by_bucket.values == nullptr) return bias;
  const int64_t gap = TimeBetween(args.sources[item.first_row + query].query_time,
                                  args.pass->key_times[item.first_time + key]);
  return bias + SearchTimeBias(scoring, item.head, gap, 0, scoring.by_bucket.columns - 1);
}

template <typename T>
__device__ void AttendSimply(const AttentionArgs& args, const Item<T>& item) {
  const int query = blockIdx.y * kSimpleWarps + threadIdx.x / kWarp;
  if (query >= item.rows) return;
  ScoredKeys& scored = reinterpret_cast<ScoredKeys*>(SharedMemory())[threadIdx.x / kWarp];
  const int lane = threadIdx.x % kWarp;
  const int head_dim = args.dims.head_dim;
  const int64_t width = args.dims.width;
  const T* q = item.queries + (item.first_row + query) * kParts * width;
  const float factor = args.sources[item.first_row + query].attention_factor;
  float* out = item.template SumsOf<float>(query, args, head_dim);
  const int key_end = min(item.key_end, item.first_position + query + 1);

  for (int dim = lane; dim < head_dim; dim += kWarp) out[dim] = 0;
  for (int first_key = max(item.key_begin, item.FirstKeyOf(query, args.scoring));
       first_key < key_end; first_key += kWarp) {
    const int count = min(kWarp, key_end - first_key);
    if (lane < count) {
      const int32_t slot = KeySlot(item.page_table, item.page_size, first_key + lane);
      float product = 0;
      for (int dim = 0; dim < head_dim; ++dim) {
        product += Widen(q[dim]) * Widen(item.keys[slot * width + dim]);
      }
      scored.weights[lane] =
          Silu(product * args.scoring.scale + BiasOf(args, item, query, first_key + lane));
      scored.slots[lane] = slot;
    }
    __syncwarp();
    for (int dim = lane; dim < head_dim; dim += kWarp) {
      float sum = 0;
      for (int i = 0; i < count; ++i) {
        sum += scored.weights[i] * Widen(item.values[scored.slots[i] * width + dim]);
      }
      out[dim] += sum * factor;
    }
    __syncwarp();
  }
}

template <typename T>
__global__ void SimpleAttentionKernel(const AttentionArgs args) {
  ForEachItem<T>(args, [&](const auto& read_item) {
    AttendSimply(args, read_item());
    return true;
  });
}

}  // namespace

AttentionKernel SimpleAttention(const Dimensions& dims) {
  const AttentionKernel::Function function = WithElement(
      dims.dtype, [](auto element) { return &SimpleAttentionKernel<decltype(element)>; });
  return {.without_biases = function,
          .with_biases = function,
          .threads = kSimpleWarps * kWarp,
          .shared_bytes = kSimpleWarps * sizeof(ScoredKeys),
          .grid_rows = kTileQueries / kSimpleWarps,
          .partials = {DType::kFp32, dims.head_dim}};
}

cudaError_t PrepareAttention(const AttentionKernel& kernel, bool biased, int* occupancy) {
  const cudaError_t error = cudaFuncSetAttribute(
      kernel.function(biased), cudaFuncAttributeMaxDynamicSharedMemorySize, kernel.shared_bytes);
  if (error != cudaSuccess) return error;
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(occupancy, kernel.function(biased),
                                                       kernel.threads, kernel.shared_bytes);
}

cudaError_t LaunchAttention(const AttentionKernel& kernel, const AttentionArgs& args, int blocks,
                            cudaStream_t stream) {
  return Launch(kernel.function(args.scoring.biased()), dim3(blocks, kernel.grid_rows),
                kernel.threads, kernel.shared_bytes, stream, args);
}

}  // namespace reckv::cuda
