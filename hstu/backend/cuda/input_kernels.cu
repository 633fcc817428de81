// Layer inputs on their way to and from the lower tiers. A warp takes one row.
#include "device/cuda/codec_row.cuh"
#include "hstu/backend/cuda/kernels.h"

namespace reckv::cuda {
namespace {

constexpr int kWarpsPerBlock = 4;

// `Word` divides the rows and their addresses.
template <typename Word>
__device__ void CopyRow(const std::byte* from, std::byte* to, int bytes) {
  for (int i = threadIdx.x % kWarp; i < bytes / static_cast<int>(sizeof(Word)); i += kWarp) {
    reinterpret_cast<Word*>(to)[i] = reinterpret_cast<const Word*>(from)[i];
  }
}

template <bool kStore>
__global__ void StoredRowsKernel(const StoredRowsArgs args) {
  const int64_t row = int64_t{blockIdx.x} * kWarpsPerBlock + threadIdx.x / kWarp;
  if (row >= args.rows || args.sources[row].input_offset < 0) return;
  const PassView& pass = *args.pass;
  // Layer 0 has no stored input, and so no slots.
  std::byte* const stored =
      (kStore ? pass.input_slots.at(args.layer - 1) : pass.pages.at(args.layer)) +
      args.sources[row].input_offset;
  int used_bytes = static_cast<int>(sizeof(RowRange)) + pass.code_bytes;
  if (pass.max_code > 0) {
    const CodecRow<float> codec = {args.x + row * args.dims.hidden,
                                   reinterpret_cast<RowRange*>(stored),
                                   reinterpret_cast<uint8_t*>(stored) + sizeof(RowRange),
                                   args.dims.hidden,
                                   pass.code_bytes,
                                   pass.max_code};
    kStore ? EncodeRow(codec) : DecodeRow(codec);
  } else {
    used_bytes = args.dims.hidden * (args.dims.dtype == DType::kFp32 ? 4 : 2);
    std::byte* const normed = static_cast<std::byte*>(args.normed) + row * used_bytes;
    const std::byte* const from = kStore ? normed : stored;
    std::byte* const to = kStore ? stored : normed;
    if (used_bytes % 16 == 0 && reinterpret_cast<uintptr_t>(stored) % 16 == 0) {
      CopyRow<Packed<uint32_t, 4>>(from, to, used_bytes);
    } else {
      CopyRow<uint16_t>(from, to, used_bytes);
    }
  }
  // Padding must not keep another user's bytes.
  const int padding = used_bytes + static_cast<int>(threadIdx.x % kWarp);
  if (kStore && padding < pass.stored_row_bytes) stored[padding] = std::byte{0};
}

}  // namespace

cudaError_t LaunchStoredRows(const StoredRowsArgs& args, bool store, cudaStream_t stream) {
  return Launch(store ? StoredRowsKernel<true> : StoredRowsKernel<false>,
                (args.rows + kWarpsPerBlock - 1) / kWarpsPerBlock, kWarpsPerBlock * kWarp, 0,
                stream, args);
}

}  // namespace reckv::cuda
