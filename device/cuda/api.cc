#include "device/cuda/api.h"

#include <cuda.h>
#include <nvtx3/nvToolsExt.h>

#include <array>
#include <fstream>
#include <string>

#include "absl/strings/ascii.h"
#include "base/log.h"
#include "base/units.h"
#include "device/cuda/shared_library.h"
#include "device/topology.h"

namespace reckv::cuda {
namespace {

// Whether anything in this process has used GPU `ordinal`. Only the driver can say so without
// creating the very context that it is asked about.
bool HasContext(int ordinal) {
  static const auto get_state = [] {
    decltype(&cuDevicePrimaryCtxGetState) function = nullptr;
    const Result<SharedLibrary> driver = SharedLibrary::Open("libcuda.so.1");
    const bool found = driver.ok() && driver->Find("cuDevicePrimaryCtxGetState", function).ok();
    return found ? function : nullptr;
  }();
  unsigned flags = 0;
  int active = 0;
  return get_state == nullptr || get_state(ordinal, &flags, &active) != CUDA_SUCCESS || active != 0;
}

}  // namespace

Status Check(cudaError_t result, std::string_view call) {
  if (result == cudaSuccess) return {};
  cudaGetLastError();  // Or the application would find our error after its own next launch.
  return {result == cudaErrorMemoryAllocation ? StatusCode::kResourceExhausted
                                              : StatusCode::kUnavailable,
          Formatted("%s failed: %s (CUDA error %d)", std::string(call.substr(0, call.find('('))),
                    cudaGetErrorString(result), static_cast<int>(result))};
}

void WarnIfFailed(cudaError_t result, std::string_view call) {
  // A static object may outlive the CUDA runtime, which has then released everything itself.
  if (result == cudaSuccess || result == cudaErrorCudartUnloading) return;
  Log(LogLevel::kWarning, Check(result, call).message());
}

GpuScope::GpuScope(int ordinal) {
  int previous = 0;
  status_ = Check(cudaGetDevice(&previous), "cudaGetDevice");
  if (status_.ok()) status_ = Check(cudaSetDevice(ordinal), "cudaSetDevice");
  if (status_.ok() && previous != ordinal) restore_ = previous;
  // Only now, since any call may create a context on the current GPU.
  if (status_.ok()) {
    status_ =
        Check(cudaThreadExchangeStreamCaptureMode(&mode_), "cudaThreadExchangeStreamCaptureMode");
  }
}

GpuScope::~GpuScope() {
  if (status_.ok())
    WarnIfFailed(cudaThreadExchangeStreamCaptureMode(&mode_),
                 "cudaThreadExchangeStreamCaptureMode");
  // A thread that never chose a GPU reports GPU 0, and "returning" to it would take hundreds of MiB
  // there for a context that nobody wants.
  if (restore_ >= 0 && HasContext(restore_)) WarnIfFailed(cudaSetDevice(restore_), "cudaSetDevice");
}

TraceRange::TraceRange(const char* name) { nvtxRangePushA(name); }
TraceRange::~TraceRange() { nvtxRangePop(); }

std::shared_timed_mutex& AllocatorLock() {
  static auto* const lock = new std::shared_timed_mutex;  // Static objects free memory too.
  return *lock;
}

Result<DeviceMemory> AllocateDevice(int ordinal, size_t bytes) {
  RECKV_ON_GPU(ordinal);
  const std::shared_lock lock(AllocatorLock());
  void* memory = nullptr;
  const Status status = Check(cudaMalloc(&memory, bytes), "cudaMalloc");
  if (status.code() == StatusCode::kResourceExhausted) {
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    RECKV_CUDA_TRY(cudaMemGetInfo(&free_bytes, &total_bytes));
    return ResourceExhausted("%.3g GiB are needed on GPU %d, which has %.3g GiB free of %.3g",
                             ToGiB(bytes), ordinal, ToGiB(free_bytes), ToGiB(total_bytes));
  }
  RECKV_RETURN_IF_ERROR(status);
  return DeviceMemory(static_cast<std::byte*>(memory), {ordinal});
}

Result<PinnedMemory> AllocatePinned(int ordinal, size_t bytes) {
  RECKV_ON_GPU(ordinal);
  const std::shared_lock lock(AllocatorLock());
  void* memory = nullptr;
  RECKV_CUDA_TRY(cudaHostAlloc(&memory, bytes, cudaHostAllocDefault));
  return PinnedMemory(static_cast<std::byte*>(memory), {ordinal});
}

Result<PinnedRange> Pin(int ordinal, std::span<std::byte> memory) {
  RECKV_ON_GPU(ordinal);
  const std::shared_lock lock(AllocatorLock());
  RECKV_CUDA_TRY(cudaHostRegister(memory.data(), memory.size(), cudaHostRegisterPortable));
  return PinnedRange(memory.data(), {ordinal});
}

Result<size_t> FreeBytes() {
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  RECKV_CUDA_TRY(cudaMemGetInfo(&free_bytes, &total_bytes));
  return free_bytes;
}

Result<OwnedStream> MakeStream(int ordinal) {
  RECKV_ON_GPU(ordinal);
  cudaStream_t stream = nullptr;
  RECKV_CUDA_TRY(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return OwnedStream(stream, {ordinal});
}

Result<OwnedEvent> MakeEvent(int ordinal, bool timed) {
  RECKV_ON_GPU(ordinal);
  cudaEvent_t event = nullptr;
  RECKV_CUDA_TRY(cudaEventCreateWithFlags(&event, timed ? 0 : cudaEventDisableTiming));
  return OwnedEvent(event, {ordinal});
}

void Drain(const OwnedStream& stream) {
  if (stream == nullptr) return;
  const GpuScope scope(stream.get_deleter().ordinal);
  WarnIfFailed(cudaStreamSynchronize(stream.get()), "cudaStreamSynchronize");
}

Result<DeviceMemory> CopyToDevice(int ordinal, std::span<const std::byte> bytes,
                                  cudaStream_t stream) {
  if (bytes.empty()) return DeviceMemory();
  RECKV_ON_GPU(ordinal);
  RECKV_ASSIGN_OR_RETURN(DeviceMemory memory, AllocateDevice(ordinal, bytes.size()));
  // cudaMemcpy would not do: from pageable memory it may return before the bytes have arrived, and
  // our streams do not wait for the default one.
  RECKV_CUDA_TRY(
      cudaMemcpyAsync(memory.get(), bytes.data(), bytes.size(), cudaMemcpyHostToDevice, stream));
  RECKV_CUDA_TRY(cudaStreamSynchronize(stream));
  return memory;
}

Result<GpuTraits> ReadTraits(int ordinal) {
  GpuTraits gpu{.ordinal = ordinal};
  RECKV_CUDA_TRY(cudaDeviceGetAttribute(&gpu.major, cudaDevAttrComputeCapabilityMajor, ordinal));
  RECKV_CUDA_TRY(cudaDeviceGetAttribute(&gpu.minor, cudaDevAttrComputeCapabilityMinor, ordinal));
  RECKV_CUDA_TRY(
      cudaDeviceGetAttribute(&gpu.multiprocessors, cudaDevAttrMultiProcessorCount, ordinal));
  RECKV_CUDA_TRY(cudaDeviceGetAttribute(&gpu.uses_host_pointers,
                                        cudaDevAttrCanUseHostPointerForRegisteredMem, ordinal));
  RECKV_CUDA_TRY(cudaDeviceGetAttribute(&gpu.max_pitch, cudaDevAttrMaxPitch, ordinal));
  return gpu;
}

int NumaNodeOf(int ordinal) {
  std::array<char, 32> slot = {};  // Such as 0000:3B:00.0.
  if (!Check(cudaDeviceGetPCIBusId(slot.data(), slot.size(), ordinal), "cudaDeviceGetPCIBusId")
           .ok())
    return kAnyNode;
  std::ifstream file("/sys/bus/pci/devices/" + absl::AsciiStrToLower(slot.data()) + "/numa_node");
  int node = 0;
  return file >> node && node >= 0 ? node : kAnyNode;
}

}  // namespace reckv::cuda
