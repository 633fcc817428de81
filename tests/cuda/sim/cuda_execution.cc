// The CUDA runtime's devices, streams, events, kernels and graphs.
#include <cuda.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdio>
#include <utility>

#include "tests/cuda/sim/lanes.h"
#include "tests/cuda/sim/machine.h"

using reckv::sim::Call;
using reckv::sim::Machine;
using reckv::sim::Operation;
using reckv::sim::Require;

struct CUevent_st {
  int gpu;
  reckv::sim::Point recorded;  // Until the first record, waiting for the event waits for nothing.
  std::shared_ptr<float> reached_ms;  // Null if it is not timed.
};

struct CUgraph_st {
  int gpu;
  std::vector<Operation> operations;
};

struct CUgraphExec_st {
  CUgraph_st graph;
  void* memory = nullptr;
};

namespace {

template <typename Resource>
cudaError_t Create(const Call& call, Resource** handle, Resource resource) {
  *handle = new Resource(std::move(resource));
  ++call->counters.live_resources;
  return cudaSuccess;
}

template <typename Resource>
cudaError_t Destroy(Resource* handle) {
  const Call call;
  call->CurrentGpu();
  --call->counters.live_resources;
  delete handle;
  return cudaSuccess;
}

}  // namespace

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "simulated error";
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = Call()->setup.driver_version;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  const Call call;
  if (call->setup.driver_version < CUDART_VERSION) return cudaErrorInsufficientDriver;
  if (call->setup.gpus == 0) return cudaErrorNoDevice;
  *count = call->setup.gpus;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* ordinal) {
  *ordinal = reckv::sim::current_gpu;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int ordinal) {
  const Call call;
  if (ordinal < 0 || ordinal >= call->setup.gpus) return cudaErrorInvalidDevice;
  reckv::sim::current_gpu = ordinal;
  call->CurrentGpu();
  return cudaSuccess;
}

CUresult cuDevicePrimaryCtxGetState(int ordinal, unsigned* flags, int* active) {
  *flags = 0;
  *active = reckv::sim::HasContext(ordinal) ? 1 : 0;
  return CUDA_SUCCESS;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int ordinal) {
  const Call call;
  if (call.Fails()) return cudaErrorUnknown;
  if (ordinal < 0 || ordinal >= call->setup.gpus) return cudaErrorInvalidDevice;
  if (attribute == cudaDevAttrMultiProcessorCount) *value = call->setup.multiprocessors;
  if (attribute == cudaDevAttrComputeCapabilityMajor) *value = call->setup.major;
  if (attribute == cudaDevAttrComputeCapabilityMinor) *value = call->setup.minor;
  if (attribute == cudaDevAttrCanUseHostPointerForRegisteredMem)
    *value = call->setup.uses_host_pointers ? 1 : 0;
  if (attribute == cudaDevAttrMaxPitch) *value = call->setup.max_pitch;
  return cudaSuccess;
}

// No machine has this slot.
cudaError_t cudaDeviceGetPCIBusId(char* slot, int bytes, int ordinal) {
  std::snprintf(slot, bytes, "FFFF:FF:%02X.0", ordinal);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  const Call call;
  if (call.Fails()) return cudaErrorUnknown;
  Require(flags == cudaStreamNonBlocking, "only non-blocking streams are simulated");
  *stream = call->AddStream(call->CurrentGpu());
  ++call->counters.live_resources;
  return cudaSuccess;
}

// As in CUDA, work already queued still runs.
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const Call call;
  call->Resolve(stream).destroyed = true;
  --call->counters.live_resources;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const Call call;
  if (call.Fails()) return cudaErrorUnknown;
  CUstream_st& target = call->Resolve(stream);
  if (Machine::BreaksCapture(target)) return cudaErrorStreamCaptureUnsupported;
  call->WaitFor(target.End());
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  const Call call;
  if (call->BreaksCapturesOn(call->CurrentGpu())) return cudaErrorStreamCaptureUnsupported;
  call->SynchronizeGpu(call->CurrentGpu());
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  const Call call;
  if (call.Fails()) return cudaErrorUnknown;
  if (flags != 0) return cudaErrorInvalidValue;
  call->Queue(call->Resolve(stream), {.after = event->recorded});
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  const Call call;
  const auto time = flags == cudaEventDisableTiming ? nullptr : std::make_shared<float>();
  return call.Fails() ? cudaErrorUnknown : Create(call, event, {call->CurrentGpu(), {}, time});
}

cudaError_t cudaEventDestroy(cudaEvent_t event) { return Destroy(event); }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const Call call;
  if (call.Fails()) return cudaErrorUnknown;
  CUstream_st& target = call->Resolve(stream);
  if (target.gpu != event->gpu) return cudaErrorInvalidResourceHandle;
  Operation operation;
  if (event->reached_ms != nullptr)
    operation.run = [time = event->reached_ms, &clock = call->counters.product_ms] {
      *time = clock;
    };
  call->Queue(target, std::move(operation));
  event->recorded = target.End();
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  const Call call;
  if (call.Fails()) return cudaErrorUnknown;
  if (start->reached_ms == nullptr || end->reached_ms == nullptr)
    return cudaErrorInvalidResourceHandle;
  if (!Machine::Passed(start->recorded) || !Machine::Passed(end->recorded))
    return cudaErrorNotReady;
  *ms = *end->reached_ms - *start->reached_ms;
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const Call call;
  if (call.Fails()) return cudaErrorUnknown;
  call->CurrentGpu();
  if (call->BreaksAnyCapture()) return cudaErrorStreamCaptureUnsupported;
  // Time passes while the host polls, but it must be ready to ask several times.
  if (call->Below(4) == 0) call->RunUntil(event->recorded);
  return Machine::Passed(event->recorded) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  const Call call;
  if (call.Fails()) return cudaErrorUnknown;
  call->CurrentGpu();
  if (call->BreaksAnyCapture()) return cudaErrorStreamCaptureUnsupported;
  call->WaitFor(event->recorded);
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  Call()->CurrentGpu();  // Any call of the runtime may create the context.
  std::swap(*mode, reckv::sim::capture_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  const Call call;
  ++call->counters.captures;
  if (call.Fails()) return cudaErrorUnknown;
  if (stream == nullptr) return cudaErrorStreamCaptureUnsupported;
  if (call->Resolve(stream).capture) return cudaErrorIllegalState;
  stream->capture = {std::this_thread::get_id(), mode};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const Call call;
  std::optional<reckv::sim::Capture>& capture = call->Resolve(stream).capture;
  if (!capture) return cudaErrorIllegalState;
  if (capture->thread != std::this_thread::get_id()) return cudaErrorStreamCaptureWrongThread;
  reckv::sim::Capture ended = *std::exchange(capture, std::nullopt);
  *graph = nullptr;
  if (call.Fails() || ended.invalidated) return cudaErrorStreamCaptureInvalidated;
  return Create(call, graph, {stream->gpu, std::move(ended.operations)});
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return Destroy(graph); }

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long /*flags*/) {
  const Call call;
  if (call.Fails()) return cudaErrorUnknown;
  const size_t bytes = call->setup.graph_bytes;
  return Create(call, executable,
                {*graph, bytes > 0 ? call->gpus[graph->gpu].memory.Allocate(bytes) : nullptr});
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  if (executable->memory != nullptr)
    Call()->gpus[executable->graph.gpu].memory.Free(executable->memory);
  return Destroy(executable);
}

cudaError_t cudaGraphUpload(cudaGraphExec_t executable, cudaStream_t stream) {
  const Call call;
  if (call.Fails()) return cudaErrorUnknown;
  return call->Resolve(stream).gpu == executable->graph.gpu ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  const Call call;
  if (call.Fails()) return cudaErrorUnknown;
  CUstream_st& target = call->Resolve(stream);
  if (target.gpu != executable->graph.gpu) return cudaErrorInvalidValue;
  ++call->counters.graph_launches;
  for (const Operation& operation : executable->graph.operations) call->Queue(target, operation);
  return cudaSuccess;
}

namespace reckv::sim {

cudaError_t AllowSharedMemory(const void* kernel, int bytes) {
  const Call call;
  if (call.Fails()) return cudaErrorUnknown;
  if (kernel == nullptr || bytes > call->setup.shared_bytes_per_block) return cudaErrorInvalidValue;
  call->gpus[call->CurrentGpu()].shared_bytes_allowed[kernel] = bytes;
  return cudaSuccess;
}

// Registers are not simulated, and are taken to allow two blocks.
cudaError_t BlocksPerMultiprocessor(int* blocks, size_t shared_bytes) {
  constexpr size_t kReservedBytes = 1024;  // Of shared memory, in each block.
  const Call call;
  if (call.Fails()) return cudaErrorUnknown;
  const size_t all_bytes = call->setup.shared_bytes_per_block + kReservedBytes;
  *blocks = std::min(static_cast<int>(all_bytes / (shared_bytes + kReservedBytes)), 2);
  return cudaSuccess;
}

cudaError_t QueueKernel(const cudaLaunchConfig_t& config, const void* kernel,
                        const std::type_info& argument_type, std::span<const std::byte> argument,
                        std::function<void()> thread_body) {
  const Call call;
  if (call.Fails()) return cudaErrorUnknown;
  if (!call->setup.loads_kernels) return cudaErrorUnsupportedPtxVersion;
  const dim3 grid = config.gridDim;
  const size_t threads = size_t{config.blockDim.x} * config.blockDim.y * config.blockDim.z;
  if (threads == 0 || threads > 1024 || std::min({grid.x, grid.y, grid.z}) == 0 ||
      grid.x > 0x7FFFFFFF || grid.y > 0xFFFF || grid.z > 0xFFFF) {
    return cudaErrorInvalidConfiguration;
  }
  const int gpu = call->CurrentGpu();
  const auto& allowed = call->gpus[gpu].shared_bytes_allowed;
  if (config.dynamicSmemBytes > (allowed.contains(kernel) ? allowed.at(kernel) : 48 * 1024)) {
    return cudaErrorInvalidValue;
  }
  if (call->substitute) {
    if (auto body = call->substitute({argument_type, argument, grid.y}))
      thread_body = std::move(body);
  }
  return call->Launch(config.stream, [gpu, config, body = std::move(thread_body)] {
    RunKernel(gpu, config, body);
  });
}

}  // namespace reckv::sim
