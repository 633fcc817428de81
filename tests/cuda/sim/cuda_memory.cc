// The CUDA runtime's allocations and copies.
#include <cuda_runtime.h>

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "tests/cuda/sim/machine.h"

using reckv::sim::Call;
using reckv::sim::EnterAllocator;
using reckv::sim::machine;
using reckv::sim::Require;

namespace {

enum class Place : uint8_t { kDevice, kPinned, kPageable, kInvalid };

// A range is invalid if it leaves its allocation, or lies only partly in one pinned range.
Place Locate(const void* address, size_t bytes) {
  for (const reckv::sim::Gpu& gpu : machine().gpus) {
    if (gpu.memory.Contains(address)) {
      return gpu.memory.Holds(address, bytes) ? Place::kDevice : Place::kInvalid;
    }
  }
  const auto* begin = static_cast<const std::byte*>(address);
  for (const auto& [start, size] : machine().pinned) {
    if (begin < start + size && start < begin + bytes) {
      return start <= begin && begin + bytes <= start + size ? Place::kPinned : Place::kInvalid;
    }
  }
  return Place::kPageable;
}

struct Copy {
  Copy(void* target, const void* source, size_t size)
      : to(target),
        from(source),
        bytes(size),
        to_place(Locate(to, bytes)),
        from_place(Locate(from, bytes)) {}

  bool Valid(cudaMemcpyKind kind) const {
    if (to_place == Place::kInvalid || from_place == Place::kInvalid) return false;
    return kind == cudaMemcpyDefault ||
           ((to_place == Place::kDevice) == (kind != cudaMemcpyDeviceToHost) &&
            (from_place == Place::kDevice) == (kind != cudaMemcpyHostToDevice));
  }

  void Run() const {
    Require(Locate(to, bytes) == to_place && Locate(from, bytes) == from_place,
            "memory was released under a copy");
    for (reckv::sim::Gpu& gpu : machine().gpus) {
      if (gpu.memory.Contains(to) || gpu.memory.Contains(from)) gpu.memory.Open();
    }
    std::memcpy(to, from, bytes);
  }

  void* to;
  const void* from;
  size_t bytes;
  Place to_place;
  Place from_place;
};

// Appends the rows of a strided copy. Each side must lie within one allocation or pinned range,
// gaps included.
cudaError_t AppendRows(const Call& call, void* to, size_t to_pitch, const void* from,
                       size_t from_pitch, size_t width, size_t height, std::vector<Copy>& rows) {
  if (width == 0 || height == 0) return cudaErrorInvalidValue;
  if (std::min(to_pitch, from_pitch) < width ||
      std::cmp_greater(std::max(to_pitch, from_pitch), call->setup.max_pitch)) {
    return cudaErrorInvalidPitchValue;
  }
  for (const Place place : {Locate(to, (height - 1) * to_pitch + width),
                            Locate(from, (height - 1) * from_pitch + width)}) {
    if (place == Place::kInvalid) return cudaErrorInvalidValue;
    Require(place != Place::kPageable, "a strided copy touches memory that is not pinned");
  }
  for (size_t row = 0; row < height; ++row) {
    rows.emplace_back(static_cast<std::byte*>(to) + row * to_pitch,
                      static_cast<const std::byte*>(from) + row * from_pitch, width);
  }
  ++call->counters.strided_copies;
  return cudaSuccess;
}

void QueueInAnyOrder(const Call& call, CUstream_st& stream, std::vector<Copy> copies) {
  std::shuffle(copies.begin(), copies.end(), call->random);
  call->Queue(stream, {[copies = std::move(copies)] {
                for (const Copy& copy : copies) copy.Run();
              }});
}

cudaError_t Pin(const Call& call, void* memory, size_t bytes) {
  call->CurrentGpu();
  if (Locate(memory, bytes) != Place::kPageable) return cudaErrorHostMemoryAlreadyRegistered;
  call->pinned[static_cast<std::byte*>(memory)] = bytes;
  ++call->counters.allocations;
  ++call->counters.live_resources;
  return cudaSuccess;
}

}  // namespace

cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  const Call call;
  if (call.Fails()) return cudaErrorUnknown;
  *free_bytes = call->gpus[call->CurrentGpu()].memory.free_bytes();
  *total_bytes = call->setup.memory_bytes;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  EnterAllocator();
  const Call call;
  if (call.Fails()) return cudaErrorUnknown;
  if (call->BreaksAnyCapture()) return cudaErrorStreamCaptureUnsupported;
  *memory = call->gpus[call->CurrentGpu()].memory.Allocate(bytes);
  if (*memory == nullptr) return cudaErrorMemoryAllocation;
  ++call->counters.allocations;
  ++call->counters.live_resources;
  return cudaSuccess;
}

cudaError_t cudaFree(void* memory) {
  EnterAllocator();
  const Call call;
  if (call->BreaksAnyCapture()) return cudaErrorStreamCaptureUnsupported;
  const int gpu = call->CurrentGpu();
  call->BeforeFree();
  if (!call->gpus[gpu].memory.Free(memory)) return cudaErrorInvalidValue;
  --call->counters.live_resources;
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned /*flags*/) {
  EnterAllocator();
  const Call call;
  if (call.Fails()) return cudaErrorUnknown;
  if (call->BreaksAnyCapture()) return cudaErrorStreamCaptureUnsupported;
  auto* fresh = new std::byte[bytes];
  std::fill_n(fresh, bytes, reckv::sim::kPoison);
  *memory = fresh;
  return Pin(call, fresh, bytes);
}

cudaError_t cudaFreeHost(void* memory) {
  EnterAllocator();
  Call()->BeforeFree();
  const cudaError_t result = cudaHostUnregister(memory);
  if (result == cudaSuccess) delete[] static_cast<std::byte*>(memory);
  return result;
}

cudaError_t cudaHostRegister(void* memory, size_t bytes, unsigned flags) {
  EnterAllocator();
  const Call call;
  if (call.Fails()) return cudaErrorUnknown;
  Require(flags == cudaHostRegisterPortable, "only portable pinned memory is simulated");
  return bytes == 0 ? cudaErrorInvalidValue : Pin(call, memory, bytes);
}

cudaError_t cudaHostUnregister(void* memory) {
  EnterAllocator();
  const Call call;
  call->CurrentGpu();
  if (call->pinned.erase(static_cast<std::byte*>(memory)) == 0) {
    return cudaErrorHostMemoryNotRegistered;
  }
  --call->counters.live_resources;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  const Call call;
  if (call.Fails()) return cudaErrorUnknown;
  const Copy copy(to, from, bytes);
  if (!copy.Valid(kind)) return cudaErrorInvalidValue;
  CUstream_st& target = call->Resolve(stream);
  ++call->counters.single_copies;
  if (copy.from_place == Place::kPageable) {
    // The source is read before the call returns, but the bytes arrive in stream order.
    const auto* source = static_cast<const std::byte*>(from);
    call->Queue(target, {[to, staged = std::vector(source, source + bytes)] {
                  Copy(to, staged.data(), staged.size()).Run();
                }});
  } else {
    call->Queue(target, {[copy] { copy.Run(); }});
  }
  if (copy.to_place == Place::kPageable) call->WaitFor(target.End());
  return cudaSuccess;
}

cudaError_t cudaMemcpyBatchAsync(void* const* to, const void* const* from, const size_t* bytes,
                                 size_t count, cudaMemcpyAttributes* attributes,
                                 size_t* first_copies, size_t attribute_count,
                                 cudaStream_t stream) {
  const Call call;
  if (call.Fails()) return cudaErrorUnknown;
  if (!call->setup.has_batch_copies) return cudaErrorCallRequiresNewerDriver;
  if (stream == nullptr || attribute_count == 0 || attribute_count > count ||
      first_copies[0] != 0 || attributes[0].srcAccessOrder == cudaMemcpySrcAccessOrderInvalid) {
    return cudaErrorInvalidValue;
  }
  CUstream_st& target = call->Resolve(stream);
  if (target.capture) return cudaErrorStreamCaptureUnsupported;
  std::vector<Copy> copies;
  for (size_t i = 0; i < count; ++i) {
    const Copy& copy = copies.emplace_back(to[i], from[i], bytes[i]);
    if (!copy.Valid(cudaMemcpyDefault)) return cudaErrorInvalidValue;
    Require(copy.to_place != Place::kPageable && copy.from_place != Place::kPageable,
            "a batch of copies touches memory that is not pinned");
    const bool within_gpu = copy.to_place == copy.from_place;
    Require(within_gpu || call->setup.uses_host_pointers,
            "a batch of copies names a host address that the GPU cannot use");
    // CUDA allows it, but from 13.1 on it is some twenty times slower.
    Require(!within_gpu || attributes[0].flags != cudaMemcpyFlagPreferOverlapWithCompute,
            "a copy within a GPU is forced onto the copy engine");
  }
  ++call->counters.batch_copies;
  QueueInAnyOrder(call, target, std::move(copies));
  return cudaSuccess;
}

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                              size_t width, size_t height, cudaMemcpyKind kind,
                              cudaStream_t stream) {
  const Call call;
  if (call.Fails()) return cudaErrorUnknown;
  std::vector<Copy> rows;
  const cudaError_t result = AppendRows(call, to, to_pitch, from, from_pitch, width, height, rows);
  if (result != cudaSuccess) return result;
  if (!rows.front().Valid(kind)) return cudaErrorInvalidValue;
  ++call->counters.single_copies;
  QueueInAnyOrder(call, call->Resolve(stream), std::move(rows));
  return cudaSuccess;
}

cudaError_t cudaMemcpy3DBatchAsync(size_t count, cudaMemcpy3DBatchOp* operations,
                                   unsigned long long flags, cudaStream_t stream) {
  const Call call;
  if (call.Fails()) return cudaErrorUnknown;
  if (!call->setup.has_batch_copies) return cudaErrorCallRequiresNewerDriver;
  if (stream == nullptr || count == 0 || flags != 0) return cudaErrorInvalidValue;
  CUstream_st& target = call->Resolve(stream);
  if (target.capture) return cudaErrorStreamCaptureUnsupported;
  Require(call->setup.uses_host_pointers,
          "a batch of strided copies is made where the GPU cannot use host addresses");
  std::vector<Copy> rows;
  for (const auto& [from, to, extent, order, copy_flags] : std::span(operations, count)) {
    Require(from.type == cudaMemcpyOperandTypePointer && to.type == from.type && extent.depth == 1,
            "only flat copies between pointers are simulated");
    if (order == cudaMemcpySrcAccessOrderInvalid) return cudaErrorInvalidValue;
    const cudaError_t result = AppendRows(call, to.op.ptr.ptr, to.op.ptr.rowLength, from.op.ptr.ptr,
                                          from.op.ptr.rowLength, extent.width, extent.height, rows);
    if (result != cudaSuccess) return result;
  }
  ++call->counters.batch_copies;
  QueueInAnyOrder(call, target, std::move(rows));
  return cudaSuccess;
}
