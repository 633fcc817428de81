// cuda_backend.h in a build without CUDA.
#include "device/cuda/gpus.h"
#include "hstu/backend/cuda/cuda_backend.h"

namespace reckv::cuda {

Result<std::unique_ptr<Backend>> OpenBackend(const Weights& /*weights*/, int /*ordinal*/,
                                             const BackendOptions& /*options*/) {
  return CountGpus().status();
}

}  // namespace reckv::cuda
