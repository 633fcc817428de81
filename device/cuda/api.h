// The CUDA runtime in this project's terms: results as Status, handles with owners.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <memory>
#include <shared_mutex>
#include <span>
#include <string_view>
#include <type_traits>

#include "base/status.h"

namespace reckv::cuda {

// `call` is the source text of the call; the message keeps what precedes its arguments.
Status Check(cudaError_t result, std::string_view call);

// For destructors, which have nobody to return a failure to.
void WarnIfFailed(cudaError_t result, std::string_view call);

// Makes a GPU the calling thread's current one, and then puts the caller's own choice back. Every
// entry into the CUDA code holds one, because any thread may call and none belongs to us.
// Meanwhile the thread's capture mode is relaxed: otherwise a query or an allocation of ours would
// spoil a graph that the application is capturing on another thread.
class GpuScope {
 public:
  explicit GpuScope(int ordinal);
  ~GpuScope();
  GpuScope(const GpuScope&) = delete;
  GpuScope& operator=(const GpuScope&) = delete;

  const Status& status() const { return status_; }

 private:
  int restore_ = -1;
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;  // The caller's, while in scope.
  Status status_;
};

// A named range in Nsight's timeline. Costs nothing measurable without a profiler.
class TraceRange {
 public:
  explicit TraceRange(const char* name);
  ~TraceRange();
  TraceRange(const TraceRange&) = delete;
  TraceRange& operator=(const TraceRange&) = delete;
};

// Allocating, pinning and freeing may wait for running kernels while they keep others from being
// launched. That deadlocks a pair of NCCL kernels of which only one has been launched. So those
// calls share this lock, and whoever launches such a pair holds it alone.
std::shared_timed_mutex& AllocatorLock();

template <auto kFree, typename Handle = void*>
cudaError_t UnderAllocatorLock(Handle handle) {
  const std::shared_lock lock(AllocatorLock());
  return kFree(handle);
}

template <auto kDestroy>
struct ReleaseOnGpu {
  int ordinal = 0;

  template <typename T>
  void operator()(T* handle) const {
    const GpuScope scope(ordinal);
    WarnIfFailed(kDestroy(handle), "releasing a CUDA resource");
  }
};

template <typename Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, ReleaseOnGpu<kDestroy>>;

using DeviceMemory = Owned<std::byte*, UnderAllocatorLock<cudaFree>>;
using PinnedMemory = Owned<std::byte*, UnderAllocatorLock<cudaFreeHost>>;
using PinnedRange = Owned<std::byte*, UnderAllocatorLock<cudaHostUnregister>>;
using OwnedStream = Owned<cudaStream_t, cudaStreamDestroy>;
using OwnedEvent = Owned<cudaEvent_t, cudaEventDestroy>;

// These fail with kResourceExhausted if the memory is not there. It is not cleared.
Result<DeviceMemory> AllocateDevice(int ordinal, size_t bytes);
Result<PinnedMemory> AllocatePinned(int ordinal, size_t bytes);
// Pins the caller's memory for every GPU.
Result<PinnedRange> Pin(int ordinal, std::span<std::byte> memory);

// Of the current GPU.
Result<size_t> FreeBytes();

// A stream that does not synchronise with the default stream.
Result<OwnedStream> MakeStream(int ordinal);
Result<OwnedEvent> MakeEvent(int ordinal, bool timed = false);
// Waits for the work on `stream`, if there is a stream, and only warns of a failure.
void Drain(const OwnedStream& stream);

// New device memory that holds `bytes`, complete on return. Not for the request path.
Result<DeviceMemory> CopyToDevice(int ordinal, std::span<const std::byte> bytes,
                                  cudaStream_t stream);

struct GpuTraits {
  int ordinal = 0;
  int major = 0;  // Compute capability.
  int minor = 0;
  int multiprocessors = 0;
  int uses_host_pointers = 0;  // Registered memory has its host address on the GPU too.
  int max_pitch = 0;           // Of a strided copy, in bytes.
};

Result<GpuTraits> ReadTraits(int ordinal);
// The NUMA node of the GPU's PCI slot, or kAnyNode if that cannot be told.
int NumaNodeOf(int ordinal);

}  // namespace reckv::cuda

#define RECKV_CUDA_TRY(call) RECKV_RETURN_IF_ERROR(::reckv::cuda::Check((call), #call))

// Runs the rest of the enclosing block on GPU `ordinal`.
#define RECKV_ON_GPU(ordinal)                             \
  const ::reckv::cuda::GpuScope reckv_gpu_scope(ordinal); \
  RECKV_RETURN_IF_ERROR(reckv_gpu_scope.status())
