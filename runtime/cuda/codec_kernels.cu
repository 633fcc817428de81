// A warp takes one row of one piece, and its lanes take the row's code bytes in turn.
#include <cmath>

#include "runtime/codec.h"
#include "runtime/cuda/codec_kernels.h"
#include "runtime/cuda/kernel_tools.cuh"

namespace reckv::cuda {
namespace {

constexpr int kRowsPerBlock = 8;

template <typename T>
struct CodecRow {
  __device__ explicit CodecRow(const CodecArgs& args)
      : index(blockIdx.x * kRowsPerBlock + threadIdx.x / kWarp), lane(threadIdx.x % kWarp) {
    std::byte* const encoded = args.stage + blockIdx.y * args.stride_bytes;
    values = reinterpret_cast<T*>(args.pieces[blockIdx.y]) + int64_t{index} * args.head_dim;
    range = reinterpret_cast<RowRange*>(encoded) + index;
    codes = reinterpret_cast<uint8_t*>(encoded) + args.rows * sizeof(RowRange) +
            int64_t{index} * args.code_bytes;
  }

  int index;
  int lane;
  T* values;
  RowRange* range;
  uint8_t* codes;
};

// The nearest bf16 on the given side of `value`.
__device__ Bf16 RoundToward(float value, bool up) {
  Bf16 rounded;
  Narrow(value, rounded);
  if (up ? Widen(rounded) < value : Widen(rounded) > value)
    rounded.bits += up == (value > 0) ? 1 : -1;
  return rounded;
}

template <typename T>
__global__ void EncodeKernel(CodecArgs args) {
  const CodecRow<T> row(args);
  if (row.index >= args.rows) return;
  float low = Widen(row.values[0]);
  float high = low;
  for (int i = row.lane; i < args.head_dim; i += kWarp) {
    low = fminf(low, Widen(row.values[i]));
    high = fmaxf(high, Widen(row.values[i]));
  }
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    low = fminf(low, __shfl_xor_sync(0xFFFFFFFF, low, distance));
    high = fmaxf(high, __shfl_xor_sync(0xFFFFFFFF, high, distance));
  }
  const Bf16 offset = RoundToward(low, /*up=*/false);
  const Bf16 scale = RoundToward((high - Widen(offset)) / args.max_code, /*up=*/true);
  if (row.lane == 0) *row.range = {scale.bits, offset.bits};

  constexpr float kSmallestNormal = 0x1p-126F;
  const float inverse = Widen(scale) >= kSmallestNormal ? 1 / Widen(scale) : 0;
  for (int i = row.lane; i < args.code_bytes; i += kWarp) {
    int packed = 0;
    for (int at = i, shift = 0; at < args.head_dim; at += args.code_bytes, shift += 4) {
      const float code = rintf((Widen(row.values[at]) - Widen(offset)) * inverse);
      packed |= static_cast<int>(fminf(fmaxf(code, 0), args.max_code)) << shift;
    }
    row.codes[i] = static_cast<uint8_t>(packed);
  }
}

template <typename T>
__global__ void DecodeKernel(CodecArgs args) {
  const CodecRow<T> row(args);
  if (row.index >= args.rows) return;
  const float scale = Widen(Bf16{row.range->scale});
  const float offset = Widen(Bf16{row.range->offset});
  for (int i = row.lane; i < args.code_bytes; i += kWarp) {
    int packed = row.codes[i];
    for (int at = i; at < args.head_dim; at += args.code_bytes, packed >>= 4) {
      Narrow(fmaf(static_cast<float>(packed & args.max_code), scale, offset), row.values[at]);
    }
  }
}

}  // namespace

cudaError_t LaunchCodec(const CodecArgs& args, int pieces, DType dtype, bool encode,
                        cudaStream_t stream) {
  const dim3 grid((args.rows + kRowsPerBlock - 1) / kRowsPerBlock, pieces);
  return WithElement(dtype, [&](auto element) {
    using T = decltype(element);
    return Launch(encode ? EncodeKernel<T> : DecodeKernel<T>, grid, kRowsPerBlock * kWarp, 0,
                  stream, args);
  });
}

}  // namespace reckv::cuda
