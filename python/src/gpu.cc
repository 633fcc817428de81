#include "python/src/gpu.h"

#include <cuda_runtime.h>

#include <string>

namespace reckv::python::gpu {
namespace {

cudaStream_t Cuda(Stream stream) { return static_cast<cudaStream_t>(stream); }

template <typename Call>
Status OnDevice(int device, const char* what, const Call& call) {
  int previous = device;
  cudaError_t error = cudaGetDevice(&previous);
  if (error == cudaSuccess) error = cudaSetDevice(device);
  if (error == cudaSuccess) error = call();
  if (previous != device) cudaSetDevice(previous);
  if (error == cudaSuccess) return {};
  cudaGetLastError();  // Or the next kernel launch would report it as its own.
  return {StatusCode::kUnavailable,
          std::string("could not ") + what + " on cuda:" + std::to_string(device) + ": " +
              cudaGetErrorString(error) + "; check that the stream belongs to that device"};
}

}  // namespace

Status Order(int device, Stream first, Stream then) {
  return OnDevice(device, "order two streams", [&] {
    cudaEvent_t event = nullptr;
    cudaError_t error = cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
    if (error != cudaSuccess) return error;
    error = cudaEventRecord(event, Cuda(first));
    if (error == cudaSuccess) error = cudaStreamWaitEvent(Cuda(then), event, 0);
    cudaEventDestroy(event);  // The driver keeps it until the wait is over.
    return error;
  });
}

Status Synchronize(int device, Stream stream) {
  return OnDevice(device, "wait for a stream", [&] { return cudaStreamSynchronize(Cuda(stream)); });
}

Result<int32_t*> Upload(int device, std::span<const int32_t> values, Stream stream) {
  void* copy = nullptr;
  Status status = OnDevice(device, "copy the page tables", [&] {
    cudaError_t error = cudaMallocAsync(&copy, values.size_bytes(), Cuda(stream));
    if (error != cudaSuccess) return error;
    // From pageable memory, the call returns only when the source has been read.
    error = cudaMemcpyAsync(copy, values.data(), values.size_bytes(), cudaMemcpyHostToDevice,
                            Cuda(stream));
    if (error != cudaSuccess) cudaFreeAsync(copy, Cuda(stream));
    return error;
  });
  if (!status.ok()) return status;
  return static_cast<int32_t*>(copy);
}

void Free(int device, int32_t* values, Stream stream) {
  static_cast<void>(OnDevice(device, "free the page tables",
                             [&] { return cudaFreeAsync(values, Cuda(stream)); }));
}

}  // namespace reckv::python::gpu
