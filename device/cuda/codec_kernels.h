#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

#include "reckv/types.h"

namespace reckv::cuda {

// Their addresses travel as the kernel's arguments, which spares a table in device memory.
inline constexpr size_t kMaxCodecPieces = 128;

// Piece i is one layer of one page in the pool. Its encoded form, as in device/codec.h, is at
// stage + i * stride_bytes.
struct CodecArgs {
  std::byte* stage;
  size_t stride_bytes;
  int32_t rows;
  int32_t head_dim;
  int32_t code_bytes;
  int32_t max_code;
  std::byte* pieces[kMaxCodecPieces];
};

cudaError_t LaunchCodec(const CodecArgs& args, int pieces, DType dtype, bool encode,
                        cudaStream_t stream);

// Does nothing, but fails if this build has no code that the GPU and its driver can run.
cudaError_t LaunchEmptyKernel(cudaStream_t stream);

}  // namespace reckv::cuda
