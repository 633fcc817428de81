#include "hstu/backend_choice.h"

#include "base/machine.h"
#include "base/status.h"
#include "hstu/cpu/backend.h"
#include "hstu/cuda/cuda_backend.h"

namespace reckv {

Result<std::vector<std::unique_ptr<Backend>>> OpenBackends(const DeviceChoice& choice,
                                                           const Weights& weights,
                                                           const Options& options) {
  std::vector<std::unique_ptr<Backend>> backends;
  if (choice.is_cpu()) {
    const int threads = options.threads > 0 ? options.threads : UsableCores();
    const cpu::Kernels& best = *cpu::SupportedKernels().front();
    RECKV_ASSIGN_OR_RETURN(backends.emplace_back(),
                           cpu::CpuBackend::Create(weights, threads, best));
    return backends;
  }
  for (const int ordinal : choice.cuda_ordinals) {
    RECKV_ASSIGN_OR_RETURN(backends.emplace_back(),
                           cuda::OpenBackend(weights, ordinal, {.graphs = options.cuda_graphs}));
  }
  return backends;
}

}  // namespace reckv
