// The kernels that treat each row on its own. A thread takes N neighbouring columns at a time: 4
// where the shape allows aligned vectors, else 1.
#include <algorithm>
#include <cmath>
#include <type_traits>

#include "device/cuda/kernel_tools.cuh"
#include "hstu/backend/cuda/activations.cuh"

namespace reckv::cuda {
namespace {

constexpr int kMaxThreads = 256;
// Shared memory holds one sum for each warp, then the row.
constexpr int kSumSlots = kMaxThreads / kWarp;

__device__ float* SharedRow() { return reinterpret_cast<float*>(SharedMemory()) + kSumSlots; }

// Every thread of the block must call this, and each gets the total.
__device__ float BlockSum(float value) {
  auto* sums = reinterpret_cast<float*>(SharedMemory());
  value = WarpSum(value);
  if (threadIdx.x % kWarp == 0) sums[threadIdx.x / kWarp] = value;
  __syncthreads();
  float total = 0;
  for (unsigned warp = 0; warp < blockDim.x / kWarp; ++warp) total += sums[warp];
  __syncthreads();
  return total;
}

// Normalises the row that `read(column)` gives and hands it to `write(column, values)`. Between the
// passes each thread keeps its own columns in shared memory.
template <int N, typename Read, typename Write>
__device__ void LayerNorm(int width, const NormWeights& norm, Read read, Write write) {
  float* row = SharedRow();
  const int first = threadIdx.x * N;
  const int step = blockDim.x * N;
  float sum = 0;
  for (int column = first; column < width; column += step) {
    const Floats<N> values = read(column);
    Store(values, row + column);
    for (const float value : values.at) sum += value;
  }
  const float mean = BlockSum(sum) / (width - norm.padding);
  float squares = 0;
  for (int column = first; column < width; column += step) {
    const Floats<N> values = Load<N>(row + column);
    for (const float value : values.at) squares += (value - mean) * (value - mean);
  }
  squares = BlockSum(squares);
  if (norm.padding > 0) squares = fmaxf(squares - norm.padding * mean * mean, 0);
  const float inverse_deviation = rsqrtf(squares / (width - norm.padding) + norm.epsilon);
  for (int column = first; column < width; column += step) {
    Floats<N> values = Load<N>(row + column);
    const Floats<N> scale = Load<N>(norm.scale + column);
    const Floats<N> shift = Load<N>(norm.shift + column);
    for (int i = 0; i < N; ++i) {
      values.at[i] = (values.at[i] - mean) * inverse_deviation * scale.at[i] + shift.at[i];
    }
    write(column, values);
  }
}

// SiLU(linear + bias) for N columns of one part of a row of uvqk.
template <typename T, int N>
__device__ Floats<N> Activated(const Dimensions& dims, const void* uvqk, const float* bias,
                               int64_t row, Part part, int column, bool silu = true) {
  Floats<N> values = Load<N>(static_cast<const T*>(uvqk) + PartOffset(dims, row, part) + column);
  const Floats<N> shift = Load<N>(bias + PartOffset(dims, 0, part) + column);
  for (int i = 0; i < N; ++i) {
    values.at[i] += shift.at[i];
    if (silu) values.at[i] = Silu(values.at[i]);
  }
  return values;
}

template <typename T>
__device__ float Rounded(float value) {
  T narrow;
  Narrow(value, narrow);
  return Widen(narrow);
}

template <int N>
__device__ Floats<N> LoadEmbedding(const RowSource& source, int column) {
  if (source.embedding == nullptr) return {};
  if (source.embedding_dtype == DType::kBf16) {
    return Load<N>(reinterpret_cast<const Bf16*>(source.embedding) + column);
  }
  if (source.embedding_dtype == DType::kFp16) {
    return Load<N>(reinterpret_cast<const Fp16*>(source.embedding) + column);
  }
  return Load<N>(reinterpret_cast<const float*>(source.embedding) + column);
}

using Chunk = Packed<uint32_t, 4>;

__global__ void TransferKernel(const TransferArgs args) {
  const size_t index = size_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index >= args.bytes / sizeof(Chunk)) return;
  static_cast<Chunk*>(args.to)[index] = static_cast<const Chunk*>(args.from)[index];
}

// N columns of a row's first x.
template <int N>
__device__ Floats<N> Embedded(const EmbedArgs& args, int64_t width, int column) {
  const RowSource& source = args.sources[blockIdx.x];
  Floats<N> x = LoadEmbedding<N>(source, column);
  for (float& value : x.at) value *= args.scale;
  const auto add = [&](const float* table, int32_t row) {
    if (row < 0) return;
    const Floats<N> term = Load<N>(table + row * width + column);
    for (int i = 0; i < N; ++i) x.at[i] += term.at[i];
  };
  add(args.ages, source.age_row);
  add(args.positions, source.position_row);
  return x;
}

template <typename T, int N>
__global__ void NormKernel(const NormArgs args) {
  const int64_t start = int64_t{blockIdx.x} * args.dims.hidden;
  const auto read = [&](int column) {
    if (args.embed.sources == nullptr) return Load<N>(args.x + start + column);
    const Floats<N> x = Embedded<N>(args.embed, args.dims.hidden, column);
    Store(x, args.x + start + column);
    return x;
  };
  LayerNorm<N>(args.dims.hidden, args.norm, read, [&](int column, const Floats<N>& values) {
    Store(values, static_cast<T*>(args.normed) + start + column);
  });
}

// One warp for each head of each row.
template <typename T, int N>
__global__ void ActivateKernel(const ActivateArgs args) {
  const Dimensions& dims = args.dims;
  const int64_t task = int64_t{blockIdx.x} * (blockDim.x / kWarp) + threadIdx.x / kWarp;
  const int64_t row = task / dims.heads;
  if (row >= args.rows) return;
  const int lane = threadIdx.x % kWarp;
  const auto head = static_cast<int>(task % dims.heads);
  const int head_begin = head * dims.head_dim;
  const int64_t key_slot = args.sources[row].key_slot;
  const bool candidate = args.sources[row].candidate;
  if (args.which == (candidate ? ActivateArgs::kHistoryWithoutQueries : ActivateArgs::kCandidates))
    return;
  const int32_t page_size = args.pass->page_size;
  T* uvqk = static_cast<T*>(args.uvqk);
  T* pages = reinterpret_cast<T*>(args.pass->pages.at(args.layer));

  float own_score = 0;
  for (int column = head_begin + lane * N; column < head_begin + dims.head_dim;
       column += kWarp * N) {
    const Floats<N> k = Activated<T, N>(dims, uvqk, args.bias, row, kPartK, column, args.silu);
    const Floats<N> v = Activated<T, N>(dims, uvqk, args.bias, row, kPartV, column, args.silu);
    if (args.which != ActivateArgs::kHistoryWithoutQueries) {
      const Floats<N> q = Activated<T, N>(dims, uvqk, args.bias, row, kPartQ, column, args.silu);
      Store(q, uvqk + PartOffset(dims, row, kPartQ) + column);
      for (int i = 0; i < N; ++i) own_score += q.at[i] * Rounded<T>(k.at[i]);
    }
    if (candidate) {
      Store(v, uvqk + PartOffset(dims, row, kPartV) + column);
    } else if (key_slot >= 0) {
      Store(k, pages + key_slot * dims.width + column);
      Store(v, pages + (key_slot + page_size) * dims.width + column);
    }
  }
  if (!candidate) return;
  own_score = WarpSum(own_score) * args.scoring.scale + BiasAt(args.scoring.by_distance, head, 0) +
              BiasAt(args.scoring.by_bucket, head, args.sources[row].own_bucket);
  if (lane == 0) args.own_weights[task] = Silu(own_score);
}

// N columns of a row's attention: its partial sums, and what a candidate takes from itself.
template <typename T, int N>
__device__ Floats<N> AttentionOf(const GateArgs& args, int64_t row, int column) {
  const Dimensions& dims = args.dims;
  const RowSource& source = args.sources[row];
  const RowPartials partials = source.partials[args.schedule];
  const int head = column / dims.head_dim;
  Floats<N> sum = {};
  if (source.candidate) {
    sum = Load<N>(static_cast<const T*>(args.uvqk) + PartOffset(dims, row, kPartV) + column);
    const float weight = args.own_weights[row * dims.heads + head] * source.attention_factor;
    for (float& value : sum.at) value *= weight;
  }
  const int64_t partial_width = dims.heads * args.partial_form.head_stride;
  const int place = head * args.partial_form.head_stride + column - head * dims.head_dim;
  const auto add = [&](const auto* all) {
#pragma unroll 8
    for (int split = 0; split < partials.count; ++split) {
      const Floats<N> partial = Load<N>(all + (partials.first + split) * partial_width + place);
      for (int i = 0; i < N; ++i) sum.at[i] += partial.at[i];
    }
  };
  args.partial_form.type == DType::kFp32 ? add(static_cast<const float*>(args.partials))
                                         : add(static_cast<const Bf16*>(args.partials));
  return sum;
}

// Chooses the divisors of GateArgs, and divides x.
template <typename T, int N>
__global__ void DivisorsKernel(const GateArgs args) {
  const int64_t row = blockIdx.x;
  float total = 0;
  for (int column = threadIdx.x * N; column < args.dims.width; column += blockDim.x * N) {
    for (const float value : AttentionOf<T, N>(args, row, column).at) total += fabsf(value);
  }
  total = BlockSum(total);
  constexpr int kFittingExponent = 14;  // fp16 holds any number with this exponent.
  const bool too_large = total >= 2 << kFittingExponent && total < INFINITY;
  const float divisor = too_large ? ldexpf(1, ilogbf(total) - kFittingExponent) : 1;
  if (threadIdx.x == 0) args.divisors[row] = divisor;
  if (!too_large) return;
  for (int column = threadIdx.x; column < args.dims.hidden; column += blockDim.x) {
    args.x[row * args.dims.hidden + column] /= divisor;
  }
}

template <typename T, int N>
__global__ void GateKernel(const GateArgs args) {
  const Dimensions& dims = args.dims;
  const int64_t row = blockIdx.x;
  const int group_width = dims.width / args.groups;
  const int group_begin = blockIdx.y * group_width;
  T* const gated_row = static_cast<T*>(args.gated) + (args.concat ? 3 * row + 2 : row) * dims.width;
  const float factor = args.divisors != nullptr ? 1 / args.divisors[row] : 1;
  const auto store = [&](Floats<N> values, int column) {
    for (float& value : values.at) value *= factor;
    Store(values, gated_row + column);
  };
  const auto attention = [&](int column) {
    column += group_begin;
    const Floats<N> sum = AttentionOf<T, N>(args, row, column);
    if (args.concat) store(sum, column - dims.width);
    return sum;
  };
  if (args.proj_bias != nullptr && blockIdx.y == 0) {
    for (int column = threadIdx.x; column < dims.hidden; column += blockDim.x) {
      float& x = args.x[row * dims.hidden + column];
      x = (args.residual ? x : 0) + args.proj_bias[column] * factor;
    }
  }
  NormWeights norm = args.norm;
  norm.scale += group_begin;
  norm.shift += group_begin;
  LayerNorm<N>(group_width, norm, attention, [&](int column, const Floats<N>& normed) {
    column += group_begin;
    Floats<N> gated = Activated<T, N>(dims, args.uvqk, args.bias, row, kPartU, column);
    if (args.concat) store(gated, column - 2 * dims.width);
    for (int i = 0; i < N; ++i) gated.at[i] *= normed.at[i];
    store(gated, column);
  });
}

__global__ void UnitRowsKernel(const UnitRowsArgs args) {
  const float* x = args.x + int64_t{blockIdx.x} * args.width;
  float* unit = args.unit + int64_t{blockIdx.x} * args.width;
  float squares = 0;
  for (int column = threadIdx.x; column < args.width; column += blockDim.x) {
    squares += x[column] * x[column];
  }
  const float scale = args.divide ? UnitScale(BlockSum(squares)) : 1;
  float* const state = args.sources[blockIdx.x].state;
  for (int column = threadIdx.x; column < args.width; column += blockDim.x) {
    unit[column] = x[column] * scale;
    if (state != nullptr) state[column] = unit[column];
  }
}

__global__ void BiasKernel(const BiasArgs args) {
  float* row = args.values + int64_t{blockIdx.x} * args.width;
  for (int column = threadIdx.x; column < args.width; column += blockDim.x) {
    float value = row[column];
    if (args.factors != nullptr) value *= args.factors[blockIdx.x];
    if (args.bias != nullptr) value += args.bias[column];
    row[column] = Apply(args.nonlinearity, value);
  }
}

// Whole warps, enough to take `columns` in one step if a block can.
int ThreadsFor(int columns) { return std::min(kMaxThreads, (columns + kWarp - 1) / kWarp * kWarp); }

size_t SharedBytes(int row_width) { return (kSumSlots + row_width) * sizeof(float); }

// Calls `use` with the N for vectors that must not straddle a multiple of `columns`.
template <typename Use>
cudaError_t WithVector(int columns, Use use) {
  return columns % 4 == 0 ? use(std::integral_constant<int, 4>{})
                          : use(std::integral_constant<int, 1>{});
}

template <typename Use>
cudaError_t WithElementAndVector(DType dtype, int columns, Use use) {
  return WithElement(dtype, [&](auto element) {
    return WithVector(columns, [&](auto n) { return use(element, n); });
  });
}

}  // namespace

cudaError_t LaunchTransfer(const TransferArgs& args, cudaStream_t stream) {
  const size_t blocks = (args.bytes / sizeof(Chunk) + kMaxThreads - 1) / kMaxThreads;
  return Launch(TransferKernel, static_cast<unsigned>(blocks), kMaxThreads, 0, stream, args);
}

cudaError_t LaunchNorm(const NormArgs& args, int rows, cudaStream_t stream) {
  const int width = args.dims.hidden;
  return WithElementAndVector(args.dims.dtype, width, [&](auto element, auto n) {
    return Launch(NormKernel<decltype(element), decltype(n)::value>, rows, ThreadsFor(width / n),
                  SharedBytes(width), stream, args);
  });
}

cudaError_t LaunchActivate(const ActivateArgs& args, cudaStream_t stream) {
  constexpr int kWarps = 4;
  const auto blocks =
      static_cast<int>((int64_t{args.rows} * args.dims.heads + kWarps - 1) / kWarps);
  return WithElementAndVector(args.dims.dtype, args.dims.head_dim, [&](auto element, auto n) {
    return Launch(ActivateKernel<decltype(element), decltype(n)::value>, blocks, kWarps * kWarp, 0,
                  stream, args);
  });
}

cudaError_t LaunchGate(const GateArgs& args, int rows, cudaStream_t stream) {
  const int width = args.dims.width / args.groups;
  return WithElementAndVector(args.dims.dtype, args.dims.head_dim, [&](auto element, auto n) {
    using T = decltype(element);
    if (args.divisors != nullptr) {
      const cudaError_t error =
          Launch(DivisorsKernel<T, decltype(n)::value>, rows, ThreadsFor(args.dims.width / n),
                 SharedBytes(0), stream, args);
      if (error != cudaSuccess) return error;
    }
    return Launch(GateKernel<T, decltype(n)::value>, dim3(rows, args.groups), ThreadsFor(width / n),
                  SharedBytes(width), stream, args);
  });
}

cudaError_t LaunchUnitRows(const UnitRowsArgs& args, int rows, cudaStream_t stream) {
  return Launch(UnitRowsKernel, rows, ThreadsFor(args.width), SharedBytes(0), stream, args);
}

cudaError_t LaunchBias(const BiasArgs& args, int rows, cudaStream_t stream) {
  return Launch(BiasKernel, rows, ThreadsFor(args.width), 0, stream, args);
}

}  // namespace reckv::cuda
