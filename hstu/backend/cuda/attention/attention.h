// HSTU attention over pages: the sum over keys of SiLU(scale q.k + bias) v. A launch has as many
// blocks as the GPU holds at once. Each takes one head of one AttentionTile after another, and
// writes their partial sums.
#pragma once

#include <optional>

#include "hstu/backend/cuda/kernels.h"

namespace reckv::cuda {

struct AttentionArgs {
  Dimensions dims;
  const PassView* pass;
  int32_t layer;
  Schedule schedule;
  const RowSource* sources;
  const void* uvqk;
  void* partials;  // In the kernel's PartialForm, each already times its row's attention_factor.
  Scoring scoring;
};

// One way to compute attention for a model's shape. In each, a K or V that is not finite reaches
// exactly the rows that see its key.
struct AttentionKernel {
  using Function = void (*)(AttentionArgs);
  Function function(bool biased) const { return biased ? with_biases : without_biases; }

  Function without_biases;
  Function with_biases;
  int threads;
  int shared_bytes;
  int grid_rows = 1;  // So many launched blocks share the work of one.
  PartialForm partials;
};

// Takes any dtype and shape, and its arithmetic is float. The fused one is checked against it.
AttentionKernel SimpleAttention(const Dimensions& dims);
// Runs on the tensor cores of any supported GPU, for heads of up to 256.
std::optional<AttentionKernel> FusedAttention(const Dimensions& dims);

// Must succeed on a GPU before a launch. Says how many of the blocks a multiprocessor holds.
cudaError_t PrepareAttention(const AttentionKernel& kernel, bool biased, int* occupancy);
cudaError_t LaunchAttention(const AttentionKernel& kernel, const AttentionArgs& args, int blocks,
                            cudaStream_t stream);

}  // namespace reckv::cuda
