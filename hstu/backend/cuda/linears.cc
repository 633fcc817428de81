#include "hstu/backend/cuda/linears.h"

#include <cublasLt.h>

#include <map>
#include <optional>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "base/units.h"
#include "device/cuda/shared_library.h"
#include "hstu/backend/cuda/capture.h"

namespace reckv::cuda {
namespace {

#define RECKV_CUBLAS_FUNCTIONS(X)         \
  X(cublasLtCreate)                       \
  X(cublasLtDestroy)                      \
  X(cublasLtGetStatusString)              \
  X(cublasLtMatrixLayoutCreate)           \
  X(cublasLtMatrixLayoutDestroy)          \
  X(cublasLtMatmulDescCreate)             \
  X(cublasLtMatmulDescSetAttribute)       \
  X(cublasLtMatmulDescDestroy)            \
  X(cublasLtMatmulPreferenceCreate)       \
  X(cublasLtMatmulPreferenceSetAttribute) \
  X(cublasLtMatmulPreferenceDestroy)      \
  X(cublasLtMatmulAlgoGetHeuristic)       \
  X(cublasLtMatmul)

struct Cublas {
  RECKV_CUBLAS_FUNCTIONS(RECKV_DECLARE_FUNCTION)

  static Result<Cublas> Load() {
    RECKV_ASSIGN_OR_RETURN(const SharedLibrary library, OpenCublasLt());
    Cublas functions;
    RECKV_CUBLAS_FUNCTIONS(RECKV_FIND_FUNCTION)
    return functions;
  }

  Status Check(cublasStatus_t result, const char* function) const {
    if (result == CUBLAS_STATUS_SUCCESS) return {};
    return Unavailable("%s failed: %s", function, cublasLtGetStatusString(result));
  }
};

#define RECKV_CUBLAS_TRY(cublas, function, ...) \
  RECKV_RETURN_IF_ERROR((cublas).Check((cublas).function(__VA_ARGS__), #function))

// Each has one owner. Unlike a unique_ptr, it can be empty before its deleter has been loaded.
template <typename Handle>
using Held = std::shared_ptr<std::remove_pointer_t<Handle>>;

cudaDataType CudaType(DType dtype) {
  if (dtype == DType::kBf16) return CUDA_R_16BF;
  return dtype == DType::kFp16 ? CUDA_R_16F : CUDA_R_32F;
}

// What every row of a matrix is aligned to, up to the 256 bytes that cuBLASLt would assume.
uint32_t Alignment(const void* data, int32_t stride, DType dtype) {
  const uintptr_t bits = reinterpret_cast<uintptr_t>(data) | stride * ElementBytes(dtype) | 256;
  return static_cast<uint32_t>(bits & ~(bits - 1));
}

struct Alignments {
  explicit Alignments(const Product& p)
      : weight(Alignment(p.weight, p.inputs, p.input_type)),
        x(Alignment(p.x, p.inputs, p.input_type)),
        y(Alignment(p.y, p.output_stride, p.output_type)) {}

  uint32_t weight;
  uint32_t x;
  uint32_t y;
};

// cuBLASLt is column-major, so it sees the transpose of each matrix and computes y^T = weight x^T:
// A is the weight, transposed back, B is x, and C and D are both y.
struct Descriptors {
  Held<cublasLtMatmulDesc_t> operation;
  Held<cublasLtMatrixLayout_t> weight;
  Held<cublasLtMatrixLayout_t> x;
  Held<cublasLtMatrixLayout_t> y;
  Held<cublasLtMatmulPreference_t> preference;
};

Result<Held<cublasLtMatrixLayout_t>> DescribeMatrix(const Cublas& cublas, DType dtype, int rows,
                                                    int columns, int stride) {
  cublasLtMatrixLayout_t layout = nullptr;
  RECKV_CUBLAS_TRY(cublas, cublasLtMatrixLayoutCreate, &layout, CudaType(dtype), columns, rows,
                   stride);
  return Held<cublasLtMatrixLayout_t>(layout, cublas.cublasLtMatrixLayoutDestroy);
}

Result<Descriptors> Describe(const Cublas& cublas, const Product& p, uint64_t workspace_bytes) {
  Descriptors d;
  cublasLtMatmulDesc_t operation = nullptr;
  RECKV_CUBLAS_TRY(cublas, cublasLtMatmulDescCreate, &operation, CUBLAS_COMPUTE_32F, CUDA_R_32F);
  d.operation.reset(operation, cublas.cublasLtMatmulDescDestroy);
  const int32_t transpose = CUBLAS_OP_T;
  RECKV_CUBLAS_TRY(cublas, cublasLtMatmulDescSetAttribute, operation, CUBLASLT_MATMUL_DESC_TRANSA,
                   &transpose, sizeof(transpose));

  RECKV_ASSIGN_OR_RETURN(d.weight,
                         DescribeMatrix(cublas, p.input_type, p.outputs, p.inputs, p.inputs));
  RECKV_ASSIGN_OR_RETURN(d.x, DescribeMatrix(cublas, p.input_type, p.rows, p.inputs, p.inputs));
  RECKV_ASSIGN_OR_RETURN(d.y,
                         DescribeMatrix(cublas, p.output_type, p.rows, p.outputs, p.output_stride));

  cublasLtMatmulPreference_t preference = nullptr;
  RECKV_CUBLAS_TRY(cublas, cublasLtMatmulPreferenceCreate, &preference);
  d.preference.reset(preference, cublas.cublasLtMatmulPreferenceDestroy);
  RECKV_CUBLAS_TRY(cublas, cublasLtMatmulPreferenceSetAttribute, preference,
                   CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &workspace_bytes,
                   sizeof(workspace_bytes));
  const Alignments alignments(p);
  const std::pair<cublasLtMatmulPreferenceAttributes_t, uint32_t> settings[] = {
      // A product split along its inputs is summed in float, not in the 16-bit output.
      {CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE},
      {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignments.weight},
      {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignments.x},
      {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignments.y},
      {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignments.y}};
  for (const auto& [attribute, value] : settings) {
    RECKV_CUBLAS_TRY(cublas, cublasLtMatmulPreferenceSetAttribute, preference, attribute, &value,
                     sizeof(value));
  }
  return d;
}

class CublasLinears final : public Linears {
 public:
  CublasLinears(const Cublas& cublas, Held<cublasLtHandle_t> handle, DeviceMemory workspace,
                size_t workspace_bytes)
      : cublas_(cublas),
        handle_(std::move(handle)),
        workspace_(std::move(workspace)),
        workspace_bytes_(workspace_bytes) {}

  ~CublasLinears() override {
    const GpuScope scope(ordinal());
    const std::shared_lock lock(AllocatorLock());  // Destroying it synchronises the device.
    handle_.reset();
  }

  Status Run(const Product& product, cudaStream_t stream) override {
    RECKV_ASSIGN_OR_RETURN(const Choice* choice, Choose(product));
    return Run(product, *choice, choice->rank.value_or(0), stream);
  }

  Result<int> FindFastest(std::span<const Product> products, cudaStream_t stream) override {
    RECKV_ASSIGN_OR_RETURN(const Choice* choice, Choose(products[0]));
    if (choice->count == 1 || choice->rank) return choice->rank.value_or(0);
    std::vector<Graph> graphs;
    for (int rank = 0; rank < choice->count; ++rank) {
      const auto launch = [&]() -> Status {
        for (const Product& product : products)
          RECKV_RETURN_IF_ERROR(Run(product, *choice, rank, stream));
        return {};
      };
      Result<Graph> graph = Capture(ordinal(), stream, launch);
      if (!graph.ok()) break;  // cuBLASLt may offer an algorithm that it then refuses to run.
      graphs.push_back(*std::move(graph));
    }
    return Race(ordinal(), stream, graphs);
  }

  Status Prefer(const Product& product, int rank) override {
    RECKV_ASSIGN_OR_RETURN(Choice* const choice, Choose(product));
    choice->rank = rank < choice->count ? rank : 0;
    return {};
  }

 private:
  static constexpr int kCandidates = 4;
  struct Choice {
    Descriptors descriptors;
    cublasLtMatmulHeuristicResult_t candidates[kCandidates] = {};
    int count = 0;
    std::optional<int> rank;  // Once one is preferred.
  };
  using Key = std::tuple<DType, DType, int, int, int, int, uint32_t, uint32_t, uint32_t>;

  int ordinal() const { return workspace_.get_deleter().ordinal; }

  Result<Choice*> Choose(const Product& p) {
    const Alignments aligned(p);
    const Key key(p.input_type, p.output_type, p.rows, p.inputs, p.outputs, p.output_stride,
                  aligned.weight, aligned.x, aligned.y);
    if (const auto known = choices_.find(key); known != choices_.end()) return &known->second;

    RECKV_ASSIGN_OR_RETURN(Descriptors descriptors, Describe(cublas_, p, workspace_bytes_));
    Choice choice = {std::move(descriptors)};
    const Descriptors& d = choice.descriptors;
    RECKV_CUBLAS_TRY(cublas_, cublasLtMatmulAlgoGetHeuristic, handle_.get(), d.operation.get(),
                     d.weight.get(), d.x.get(), d.y.get(), d.y.get(), d.preference.get(),
                     kCandidates, choice.candidates, &choice.count);
    if (choice.count == 0) {
      return Unavailable("cuBLASLt has no algorithm for %d rows by %d inputs by %d outputs", p.rows,
                         p.inputs, p.outputs);
    }
    return &choices_.emplace(key, std::move(choice)).first->second;
  }

  Status Run(const Product& product, const Choice& choice, int rank, cudaStream_t stream) {
    const Descriptors& d = choice.descriptors;
    const float alpha = 1;
    const float beta = product.accumulate ? 1 : 0;
    RECKV_CUBLAS_TRY(cublas_, cublasLtMatmul, handle_.get(), d.operation.get(), &alpha,
                     product.weight, d.weight.get(), product.x, d.x.get(), &beta, product.y,
                     d.y.get(), product.y, d.y.get(), &choice.candidates[rank].algo,
                     workspace_.get(), workspace_bytes_, stream);
    return {};
  }

  const Cublas cublas_;
  Held<cublasLtHandle_t> handle_;
  const DeviceMemory workspace_;
  const size_t workspace_bytes_;
  std::map<Key, Choice> choices_;  // Stays small, because rows come in buckets.
};

}  // namespace

size_t Linears::AdvisedWorkspaceBytes(const GpuTraits& gpu) {
  return (gpu.major >= 9 ? 32 : 4) * kMiB;
}

Result<std::unique_ptr<Linears>> Linears::Open(const GpuTraits& gpu, size_t workspace_bytes) {
  RECKV_ASSIGN_OR_RETURN(const Cublas cublas, Cublas::Load());
  RECKV_ASSIGN_OR_RETURN(DeviceMemory workspace, AllocateDevice(gpu.ordinal, workspace_bytes));
  cublasLtHandle_t handle = nullptr;
  {
    const std::shared_lock lock(AllocatorLock());
    RECKV_CUBLAS_TRY(cublas, cublasLtCreate, &handle);
  }
  return {std::make_unique<CublasLinears>(cublas,
                                          Held<cublasLtHandle_t>(handle, cublas.cublasLtDestroy),
                                          std::move(workspace), workspace_bytes)};
}

Status CheckCublasLt(const Product& product) {
  RECKV_ASSIGN_OR_RETURN(const Cublas cublas, Cublas::Load());
  return Describe(cublas, product, 0).status();
}

}  // namespace reckv::cuda
