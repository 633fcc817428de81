#include "device/cuda/copy_list.h"

namespace reckv::cuda {

void CopyList::Add(std::byte* to, const std::byte* from, size_t bytes) {
  if (!to_.empty() && static_cast<std::byte*>(to_.back()) + bytes_.back() == to &&
      static_cast<std::byte*>(from_.back()) + bytes_.back() == from) {
    bytes_.back() += bytes;
    return;
  }
  to_.push_back(to);
  from_.push_back(const_cast<std::byte*>(from));
  bytes_.push_back(bytes);
}

void CopyList::Add(const Rows& rows) {
  if (rows.count > 1) return strided_.push_back(rows);
  to_.push_back(rows.to);
  from_.push_back(rows.from);
  bytes_.push_back(rows.row_bytes);
}

Status CopyList::Submit(cudaStream_t stream) {
  Status status = QueuePlain(stream);
  if (status.ok()) status = QueueStrided(stream);
  to_.clear();
  from_.clear();
  bytes_.clear();
  strided_.clear();
  return status;
}

bool CopyList::FallsBack(cudaError_t result) {
  batches_ = result != cudaErrorNotSupported && result != cudaErrorCallRequiresNewerDriver;
  return !batches_;
}

Status CopyList::QueuePlain(cudaStream_t stream) {
  if (batches_ && to_.size() > 1) {
    const cudaError_t result = QueuePlainBatch(stream);
    if (Status status = Check(result, "cudaMemcpyBatchAsync"); !FallsBack(result)) return status;
  }
  for (size_t i = 0; i < to_.size(); ++i) {
    RECKV_CUDA_TRY(cudaMemcpyAsync(to_[i], from_[i], bytes_[i], cudaMemcpyDefault, stream));
  }
  return {};
}

Status CopyList::QueueStrided(cudaStream_t stream) {
  if (batches_ && strided_.size() > 1) {
    const cudaError_t result = QueueStridedBatch(stream);
    if (Status status = Check(result, "cudaMemcpy3DBatchAsync"); !FallsBack(result)) return status;
  }
  for (const Rows& rows : strided_) {
    RECKV_CUDA_TRY(cudaMemcpy2DAsync(rows.to, rows.to_pitch, rows.from, rows.from_pitch,
                                     rows.row_bytes, rows.count, cudaMemcpyDefault, stream));
  }
  return {};
}

cudaError_t CopyList::QueuePlainBatch([[maybe_unused]] cudaStream_t stream) {
#if CUDART_VERSION >= 12080
  cudaMemcpyAttributes attributes = {};
  attributes.srcAccessOrder = cudaMemcpySrcAccessOrderStream;
  // Within a GPU this would force the copy engine, which is far slower there than a kernel.
  if (route_ != Route::kWithinGpu) attributes.flags = cudaMemcpyFlagPreferOverlapWithCompute;
  size_t first_copy = 0;
#if CUDART_VERSION >= 13000
  return cudaMemcpyBatchAsync(to_.data(), from_.data(), bytes_.data(), to_.size(), &attributes,
                              &first_copy, 1, stream);
#else
  size_t failed_copy = 0;
  return cudaMemcpyBatchAsync(to_.data(), from_.data(), bytes_.data(), to_.size(), &attributes,
                              &first_copy, 1, &failed_copy, stream);
#endif
#else
  return cudaErrorNotSupported;
#endif
}

cudaError_t CopyList::QueueStridedBatch([[maybe_unused]] cudaStream_t stream) const {
#if CUDART_VERSION >= 12080
  const auto operand = [](std::byte* start, size_t pitch) {
    cudaMemcpy3DOperand side = {.type = cudaMemcpyOperandTypePointer, .op = {}};
    side.op.ptr.ptr = start;
    side.op.ptr.rowLength = pitch;
    return side;
  };
  const unsigned flags =
      route_ == Route::kWithinGpu ? 0 : unsigned{cudaMemcpyFlagPreferOverlapWithCompute};
  std::vector<cudaMemcpy3DBatchOp> copies;
  copies.reserve(strided_.size());
  for (const Rows& rows : strided_) {
    copies.push_back({.src = operand(rows.from, rows.from_pitch),
                      .dst = operand(rows.to, rows.to_pitch),
                      .extent = {.width = rows.row_bytes, .height = rows.count, .depth = 1},
                      .srcAccessOrder = cudaMemcpySrcAccessOrderStream,
                      .flags = flags});
  }
#if CUDART_VERSION >= 13000
  return cudaMemcpy3DBatchAsync(copies.size(), copies.data(), /*flags=*/0, stream);
#else
  size_t failed_copy = 0;
  return cudaMemcpy3DBatchAsync(copies.size(), copies.data(), &failed_copy, /*flags=*/0, stream);
#endif
#else
  return cudaErrorNotSupported;
#endif
}

}  // namespace reckv::cuda
