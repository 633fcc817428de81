// The check at open that an attention kernel works on the GPU at hand.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "hstu/backend/backend.h"
#include "hstu/backend/cuda/attention/attention.h"

namespace reckv::cuda {

// The inputs of one layer's attention, in host memory.
struct AttentionCase {
  // Seeded values in [-1, 1] for one request, in pages that run backwards through the pool: the
  // last `new_tokens` of `history_tokens`, and then the candidates. What no kernel may read is NaN.
  AttentionCase(const Dimensions& dimensions, int tokens_in_page, int history_tokens,
                int new_tokens, int candidates);

  // Gives it a window, and biases by distance and by time.
  AttentionCase& AddBiases(int32_t window_tokens);

  // Gives [rows][W].
  Result<std::vector<float>> Run(const AttentionKernel& kernel, int blocks, int ordinal,
                                 cudaStream_t stream) const;

  Dimensions dims;
  int32_t page_size;
  int32_t rows;
  std::vector<RowRun> runs;
  std::vector<int32_t> page_table;
  std::vector<std::byte> uvqk;
  std::vector<std::byte> pages;
  std::vector<RowSource> sources;

  int32_t window = 0;
  std::vector<float> by_distance;  // [heads][some]
  std::vector<float> by_bucket;    // Likewise.
  std::vector<int64_t> bucket_bounds;
  std::vector<int64_t> key_times;
};

// Prepares `kernel` for `dims`, and fails unless it agrees with the simple one. Gives how
// many of its blocks a multiprocessor holds.
Result<int> CheckAttention(const AttentionKernel& kernel, const Dimensions& dims, bool biased,
                           int ordinal, cudaStream_t stream);

}  // namespace reckv::cuda
