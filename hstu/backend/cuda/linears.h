#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <memory>
#include <span>

#include "device/cuda/api.h"
#include "reckv/status.h"
#include "reckv/types.h"

namespace reckv::cuda {

// y = x weight^T, or y += that, summed in float. All three are row-major and in device memory.
struct Product {
  DType input_type;   // Of x and weight.
  DType output_type;  // input_type or kFp32.
  int32_t rows;
  int32_t inputs;
  int32_t outputs;
  int32_t output_stride;  // Elements between rows of y.
  const void* x;          // [rows][inputs]
  const void* weight;     // [outputs][inputs]
  void* y;
  bool accumulate = false;
};

// Runs linear layers with cuBLASLt, remembering the algorithm for each shape. It owns a workspace,
// so it serves one stream. Its GPU must be current in every call.
class Linears {
 public:
  static size_t AdvisedWorkspaceBytes(const GpuTraits& gpu);
  // With less than is advised, cuBLASLt has fewer algorithms to choose from.
  static Result<std::unique_ptr<Linears>> Open(const GpuTraits& gpu, size_t workspace_bytes);

  virtual ~Linears() = default;
  virtual Status Run(const Product& product, cudaStream_t stream) = 0;

  // Times cuBLASLt's first few algorithms over `products`, which differ only in their weights, and
  // gives the rank of the fastest. It overwrites y. A shape with a preferred rank is not timed
  // again.
  virtual Result<int> FindFastest(std::span<const Product> products, cudaStream_t stream) = 0;
  // Products of this shape take the algorithm of that rank from now on, in place of the first.
  virtual Status Prefer(const Product& product, int rank) = 0;
};

// Whether cuBLASLt loads, has every function that Linears calls, and accepts the descriptors of
// `product`. Needs no GPU.
Status CheckCublasLt(const Product& product);

}  // namespace reckv::cuda
