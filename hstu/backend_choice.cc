#include "hstu/backend_choice.h"

#include "base/machine.h"
#include "base/status.h"
#include "hstu/cpu/backend.h"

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
  return InvalidArgument("device is %s, but this build has no CUDA kernels; use device cpu",
                         choice.name());
}

}  // namespace reckv
