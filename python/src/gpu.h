// The little CUDA that handing tensors to Python takes. Each call names its device, and leaves the
// thread's current device as it was.
#pragma once

#include <cstdint>
#include <span>

#include "reckv/kv_cache.h"

namespace reckv::python::gpu {

// Later work on `then` waits for the work queued on `first` so far. The host does not wait.
Status Order(int device, Stream first, Stream then);
Status Synchronize(int device, Stream stream);

// A copy of `values` in device memory, for later work on `stream`. `values` may go at once.
Result<int32_t*> Upload(int device, std::span<const int32_t> values, Stream stream);
// Frees such a copy once the work queued on `stream` has finished.
void Free(int device, int32_t* values, Stream stream);

}  // namespace reckv::python::gpu
