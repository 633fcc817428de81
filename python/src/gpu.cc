#include "python/src/gpu.h"

#include <cuda_runtime.h>

#include <cstdint>
#include <map>

#include "base/mutex.h"
#include "device/cuda/api.h"

namespace reckv::python::gpu {
namespace {

cudaStream_t Cuda(Stream stream) { return static_cast<cudaStream_t>(stream); }

// Runs `call` on the device, and adds `what` it was for and a remedy to its error.
template <typename Call>
Status OnDevice(int device, const char* what, const Call& call) {
  RECKV_ON_GPU(device);
  const Status status = call();
  if (status.ok()) return {};
  return Unavailable("could not %s on cuda:%d: %s; check that the stream belongs to that device",
                     what, device, status.message());
}

// The device's default pool is the application's, and gives its memory back at every
// synchronisation. These keep theirs, for as long as the process lives.
Result<cudaMemPool_t> FindPool(int device) {
  static Mutex mutex;
  static auto* const pools = new std::map<int, cudaMemPool_t>;
  const MutexLock lock(mutex);
  cudaMemPool_t& kept = (*pools)[device];
  if (kept != nullptr) return kept;
  cudaMemPoolProps properties = {};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeDevice;
  properties.location.id = device;
  cudaMemPool_t made = nullptr;
  RECKV_CUDA_TRY(cudaMemPoolCreate(&made, &properties));
  cuda::Owned<cudaMemPool_t, cudaMemPoolDestroy> pool(made, {device});
  uint64_t keep_bytes = UINT64_MAX;
  RECKV_CUDA_TRY(cudaMemPoolSetAttribute(made, cudaMemPoolAttrReleaseThreshold, &keep_bytes));
  return kept = pool.release();
}

}  // namespace

Status Order(int device, Stream first, Stream then) {
  return OnDevice(device, "order two streams", [&]() -> Status {
    // The driver keeps a destroyed event until the wait is over.
    RECKV_ASSIGN_OR_RETURN(const cuda::OwnedEvent event, cuda::MakeEvent(device));
    RECKV_CUDA_TRY(cudaEventRecord(event.get(), Cuda(first)));
    return cuda::Check(cudaStreamWaitEvent(Cuda(then), event.get(), 0), "cudaStreamWaitEvent");
  });
}

Status Synchronize(int device, Stream stream) {
  RECKV_ON_GPU(device);
  return cuda::Check(cudaStreamSynchronize(Cuda(stream)), "cudaStreamSynchronize");
}

Result<int32_t*> Upload(int device, std::span<const int32_t> values, Stream stream) {
  void* copy = nullptr;
  const Status status = OnDevice(device, "copy the page tables", [&]() -> Status {
    RECKV_ASSIGN_OR_RETURN(cudaMemPool_t pool, FindPool(device));
    RECKV_CUDA_TRY(cudaMallocFromPoolAsync(&copy, values.size_bytes(), pool, Cuda(stream)));
    // From pageable memory, the call returns only when the source has been read.
    const cudaError_t error = cudaMemcpyAsync(copy, values.data(), values.size_bytes(),
                                              cudaMemcpyHostToDevice, Cuda(stream));
    if (error != cudaSuccess) cudaFreeAsync(copy, Cuda(stream));
    return cuda::Check(error, "cudaMemcpyAsync");
  });
  if (!status.ok()) return status;
  return static_cast<int32_t*>(copy);
}

void Free(int device, int32_t* values, Stream stream) {
  const cuda::GpuScope scope(device);
  cuda::WarnIfFailed(cudaFreeAsync(values, Cuda(stream)), "cudaFreeAsync");
}

}  // namespace reckv::python::gpu
