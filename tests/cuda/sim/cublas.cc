// cuBLASLt's D = alpha op(A) B + beta C, on column-major matrices.
#include <cublasLt.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "base/float16.h"
#include "tests/cuda/sim/machine.h"

using reckv::DType;
using reckv::sim::Call;
using reckv::sim::Require;

struct cublasLtContext {
  int gpu;
};

struct cublasLtMatrixLayoutOpaque_t {
  size_t bytes() const { return ((columns - 1) * stride + rows) * reckv::ElementBytes(dtype); }
  float At(const void* data, size_t row, size_t column) const {
    return reckv::LoadElement(dtype, static_cast<const std::byte*>(data), column * stride + row);
  }

  DType dtype;
  size_t rows;
  size_t columns;
  size_t stride;
};

struct cublasLtMatmulDescOpaque_t {
  int32_t a_operation = CUBLAS_OP_N;
};

struct cublasLtMatmulPreferenceOpaque_t {
  cublasLtMatmulAlgo_t allowed = {{256, 256, 256, 256}, 0};
  uint32_t reduction_schemes = 7;
};

namespace {

using Layout = cublasLtMatrixLayoutOpaque_t;

template <typename Resource>
cublasStatus_t Create(Resource** handle, const Resource& resource) {
  const Call call;
  if (call.Fails()) return CUBLAS_STATUS_EXECUTION_FAILED;
  *handle = new Resource(resource);
  ++call->counters.live_resources;
  return CUBLAS_STATUS_SUCCESS;
}

template <typename Resource>
cublasStatus_t Destroy(Resource* handle) {
  --Call()->counters.live_resources;
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

template <typename T>
cublasStatus_t Set(T& field, const void* value, size_t bytes) {
  if (Call().Fails()) return CUBLAS_STATUS_EXECUTION_FAILED;
  if (bytes != sizeof(field)) return CUBLAS_STATUS_INVALID_VALUE;
  std::memcpy(&field, value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t CheckShapes(bool transposed, const Layout& a, const Layout& b, const Layout& c,
                           const Layout& d) {
  if ((transposed ? a.rows : a.columns) != b.rows || (transposed ? a.columns : a.rows) != d.rows ||
      b.columns != d.columns || c.rows != d.rows || c.columns != d.columns) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  const bool supported =
      a.dtype == b.dtype && c.dtype == d.dtype && (d.dtype == a.dtype || d.dtype == DType::kFp32);
  return supported ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
}

struct Matmul {
  void Run() const {
    const size_t m = d_layout.rows;
    const size_t k = b_layout.rows;
    std::vector<float> left(m * k);
    for (size_t i = 0; i < left.size(); ++i) {
      left[i] = transposed ? a_layout.At(a, i / m, i % m) : a_layout.At(a, i % m, i / m);
    }
    std::vector<float> sums(m);
    for (size_t column = 0; column < d_layout.columns; ++column) {
      std::fill(sums.begin(), sums.end(), 0);
      for (size_t i = 0; i < k; ++i) {
        const float right = b_layout.At(b, i, column);
        for (size_t row = 0; row < m; ++row) sums[row] += left[i * m + row] * right;
      }
      for (size_t row = 0; row < m; ++row) {
        const float addend = beta == 0 ? 0 : beta * c_layout.At(c, row, column);
        reckv::StoreElement(d_layout.dtype, alpha * sums[row] + addend, static_cast<std::byte*>(d),
                            column * d_layout.stride + row);
      }
    }
  }

  bool transposed;
  float alpha, beta;
  const void *a, *b, *c;
  void* d;
  Layout a_layout, b_layout, c_layout, d_layout;
};

}  // namespace

const char* cublasLtGetStatusString(cublasStatus_t /*status*/) { return "simulated error"; }

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  const int gpu = Call()->CurrentGpu();
  return Create(handle, {gpu});
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  Require(handle->gpu == reckv::sim::current_gpu, "a cuBLASLt handle was destroyed on another GPU");
  return Destroy(handle);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t stride) {
  if (rows == 0 || columns == 0 || stride < static_cast<int64_t>(rows)) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  DType dtype = DType::kFp32;
  if (type == CUDA_R_16BF) dtype = DType::kBf16;
  if (type == CUDA_R_16F) dtype = DType::kFp16;
  return Create(layout, {dtype, rows, columns, static_cast<size_t>(stride)});
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return Destroy(layout);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation,
                                        cublasComputeType_t /*compute_type*/,
                                        cudaDataType scale_type) {
  return scale_type == CUDA_R_32F ? Create(operation, {}) : CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation,
                                              cublasLtMatmulDescAttributes_t /*attribute*/,
                                              const void* value, size_t bytes) {
  return Set(operation->a_operation, value, bytes);
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
  return Destroy(operation);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return Create(preference, {});
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* value, size_t bytes) {
  if (attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES) {
    return Set(preference->allowed.workspace_bytes, value, bytes);
  }
  if (attribute == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK) {
    return Set(preference->reduction_schemes, value, bytes);
  }
  return Set(preference->allowed.alignments[attribute], value, bytes);
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return Destroy(preference);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t /*handle*/,
                                              cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t* results,
                                              int* found) {
  if (Call().Fails()) return CUBLAS_STATUS_EXECUTION_FAILED;
  ++Call()->counters.heuristics;
  if (wanted < 1) return CUBLAS_STATUS_INVALID_VALUE;
  *found = std::min(wanted, static_cast<int>(Call()->setup.algorithm_ms.size()));
  for (int rank = 0; rank < *found; ++rank) {
    results[rank].algo = preference->allowed;
    results[rank].algo.rank = rank;
  }
  return CheckShapes(operation->a_operation == CUBLAS_OP_T, *a, *b, *c, *d);
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
  const Call call;
  if (call.Fails() || handle->gpu != call->CurrentGpu()) return CUBLAS_STATUS_EXECUTION_FAILED;
  const bool transposed = operation->a_operation == CUBLAS_OP_T;
  const cublasStatus_t shapes = CheckShapes(transposed, *a_layout, *b_layout, *c_layout, *d_layout);
  if (shapes != CUBLAS_STATUS_SUCCESS) return shapes;

  const reckv::sim::GpuMemory& memory = call->gpus[handle->gpu].memory;
  const void* matrices[] = {a, b, c, d};
  const Layout* layouts[] = {a_layout, b_layout, c_layout, d_layout};
  for (int i = 0; i < 4; ++i) {
    Require(memory.Holds(matrices[i], layouts[i]->bytes()), "a matrix leaves its allocation");
    if (reinterpret_cast<uintptr_t>(matrices[i]) % algorithm->alignments[i] != 0) {
      return CUBLAS_STATUS_NOT_SUPPORTED;
    }
  }
  if (workspace_bytes < algorithm->workspace_bytes || !memory.Holds(workspace, workspace_bytes) ||
      reinterpret_cast<uintptr_t>(workspace) % 256 != 0) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  const Matmul matmul{transposed,
                      *static_cast<const float*>(alpha),
                      *static_cast<const float*>(beta),
                      a,
                      b,
                      c,
                      d,
                      *a_layout,
                      *b_layout,
                      *c_layout,
                      *d_layout};
  const auto run = [matmul, ms = call->setup.algorithm_ms.at(algorithm->rank),
                    &clock = call->counters.product_ms] {
    matmul.Run();
    clock += ms;
  };
  return call->Launch(stream, run) == cudaSuccess ? CUBLAS_STATUS_SUCCESS
                                                  : CUBLAS_STATUS_EXECUTION_FAILED;
}
