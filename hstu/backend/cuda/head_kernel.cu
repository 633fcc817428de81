// The whole of a small head in one launch. A block keeps a few rows in shared memory, and takes
// them through every layer.
#include <algorithm>

#include "device/cuda/kernel_tools.cuh"
#include "hstu/backend/cuda/activations.cuh"

namespace reckv::cuda {
namespace {

constexpr int kHeadWarps = 16;
// Each block reads all weights. With more rows, one request would leave most of the GPU idle.
constexpr int kHeadRows = 4;
constexpr int kWarpOutputs = 4;
constexpr int kMaxHeadWidth = 48 * 1024 / (2 * kHeadRows * sizeof(float));
// By estimate, cuBLASLt's reuse of more weights than this gains more than its launches cost.
constexpr int64_t kMaxHeadWeights = 1 << 19;

struct HeadRows {
  __device__ float* operator[](int row) const { return first + row * stride; }

  float* first;
  int stride;
};

// A warp makes a few outputs of every row at a time, and its lanes share out the inputs, N each.
template <int N>
__device__ void ApplyLayer(const HeadLayer& layer, Nonlinearity after, HeadRows from, HeadRows to) {
  const int lane = threadIdx.x % kWarp;
  for (int first = threadIdx.x / kWarp * kWarpOutputs; first < layer.outputs;
       first += kHeadWarps * kWarpOutputs) {
    float sums[kWarpOutputs][kHeadRows] = {};
#pragma unroll 4
    for (int input = lane * N; input < layer.inputs; input += kWarp * N) {
      for (int i = 0; i < kWarpOutputs; ++i) {
        const int output = min(first + i, layer.outputs - 1);
        const Floats<N> weights = Load<N>(layer.weight + output * layer.inputs + input);
        for (int row = 0; row < kHeadRows; ++row) {
          const Floats<N> values = Load<N>(from[row] + input);
          for (int j = 0; j < N; ++j) sums[i][row] += weights.at[j] * values.at[j];
        }
      }
    }
    float mine = 0;
    for (int i = 0; i < kWarpOutputs * kHeadRows; ++i) {
      const float total = WarpSum(sums[i / kHeadRows][i % kHeadRows]);
      if (lane == i) mine = total;
    }
    const int output = first + lane / kHeadRows;
    if (lane < kWarpOutputs * kHeadRows && output < layer.outputs)
      to[lane % kHeadRows][output] = Apply(after, mine + layer.bias[output]);
  }
}

__global__ void __launch_bounds__(kHeadWarps* kWarp)
    HeadKernel(const __grid_constant__ HeadArgs args) {
  HeadRows from = {reinterpret_cast<float*>(SharedMemory()), args.row_stride};
  HeadRows to = {from[kHeadRows], from.stride};
  const int64_t first_row = int64_t{blockIdx.x} * kHeadRows;
  if (const int row = threadIdx.x / kWarp; row < kHeadRows) {
    const int width = args.layers[0].inputs;
    const float* const x = args.x + (first_row + row) * width;
    float squares = 0;
#pragma unroll 16
    for (int column = threadIdx.x % kWarp; column < width; column += kWarp)
      squares += x[column] * x[column];
    const float scale = args.divide ? UnitScale(WarpSum(squares)) : 1;
#pragma unroll 16
    for (int column = threadIdx.x % kWarp; column < width; column += kWarp)
      from[row][column] = x[column] * scale;
  }
  for (int i = 0; i < args.layer_count; ++i) {
    __syncthreads();
    const Nonlinearity after = i + 1 < args.layer_count ? args.between : Nonlinearity::kNone;
    args.layers[i].inputs % 4 == 0 ? ApplyLayer<4>(args.layers[i], after, from, to)
                                   : ApplyLayer<1>(args.layers[i], after, from, to);
    const HeadRows written = to;
    to = from;
    from = written;
  }
  __syncthreads();
  const int outputs = args.layers[args.layer_count - 1].outputs;
  for (int i = threadIdx.x; i < kHeadRows * outputs; i += blockDim.x)
    args.pass->outputs[first_row * outputs + i] = from[i / outputs][i % outputs];
}

}  // namespace

bool FitsOneLaunch(std::span<const HeadLayer> head) {
  int64_t weights = 0;
  for (const HeadLayer& layer : head) {
    if (std::max(layer.inputs, layer.outputs) > kMaxHeadWidth) return false;
    weights += int64_t{layer.inputs} * layer.outputs;
  }
  return !head.empty() && head.size() <= HeadArgs::kMaxLayers && weights <= kMaxHeadWeights;
}

cudaError_t LaunchHead(const HeadArgs& args, int rows, cudaStream_t stream) {
  return Launch(HeadKernel, rows / kHeadRows, kHeadWarps * kWarp,
                sizeof(float) * 2 * kHeadRows * args.row_stride, stream, args);
}

}  // namespace reckv::cuda
