// A build without CUDA opens only the CPU device, whose steps call none of these.
#include "python/src/gpu.h"

namespace reckv::python::gpu {
namespace {

Status NoCuda() { return {StatusCode::kUnavailable, "this build has no CUDA; use device cpu"}; }

}  // namespace

Status Order(int /*device*/, Stream /*first*/, Stream /*then*/) { return NoCuda(); }
Status Synchronize(int /*device*/, Stream /*stream*/) { return NoCuda(); }
Result<int32_t*> Upload(int /*device*/, std::span<const int32_t> /*values*/, Stream /*stream*/) {
  return NoCuda();
}
void Free(int /*device*/, int32_t* /*values*/, Stream /*stream*/) {}

}  // namespace reckv::python::gpu
