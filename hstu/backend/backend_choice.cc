#include "hstu/backend/backend_choice.h"

#include <future>

#include "base/machine.h"
#include "base/status.h"
#include "device/codec.h"
#include "hstu/backend/cpu/backend.h"
#include "hstu/backend/cpu/processor.h"
#include "hstu/backend/cuda/cuda_backend.h"

namespace reckv {

int CpuThreads(const Options& options) {
  return options.threads > 0 ? options.threads : UsableCores();
}

int BatchTokens(const Options& options, bool on_cpu) {
  // A CPU gains from a batch only until reading the weights is a small part of it.
  constexpr int kOnCpu = 512;
  constexpr int kOnGpu = 8192;
  if (options.max_batch_tokens > 0) return options.max_batch_tokens;
  return on_cpu ? kOnCpu : kOnGpu;
}

KvLayout LayoutOf(const ModelConfig& config, bool on_cpu, CpuMath cpu_math) {
  using Type = LayerInputs::Type;
  const bool int16 = cpu::ChooseMath(cpu_math, config.dtype) == CpuMath::kInt16;
  return {.num_layers = config.num_layers,
          .num_heads = config.num_heads,
          .head_dim = config.head_dim,
          .dtype = config.dtype,
          .inputs = {config.hidden_size, !on_cpu ? Type::kLikeKv
                                         : int16 ? Type::kInt16
                                                 : Type::kFp32}};
}

Result<Backends> OpenBackends(const DeviceChoice& choice, const Weights& weights,
                              const Options& options, CpuMath cpu_math) {
  Backends backends;
  if (choice.is_cpu()) {
    const int threads = CpuThreads(options);
    const cpu::Kernels& best = *cpu::SupportedKernels(cpu_math).front();
    RECKV_ASSIGN_OR_RETURN(backends.emplace_back(),
                           cpu::CpuBackend::Create(weights, threads, best));
    return backends;
  }
  const cuda::BackendOptions cuda_options = {
      .graphs = options.cuda_graphs,
      .reserved_passes = options.cuda_passes,
      .reserved_rows = BatchTokens(options, /*on_cpu=*/false),
      .stores_inputs = StoresInputs(options.offload_codec)};
  // The GPUs load and record side by side. This thread takes the first, and any that gets no
  // thread.
  std::vector<std::future<Result<std::unique_ptr<Backend>>>> opening;
  for (const int ordinal : choice.cuda_ordinals) {
    const auto when =
        opening.empty() ? std::launch::deferred : std::launch::async | std::launch::deferred;
    opening.push_back(std::async(
        when, [&, ordinal] { return cuda::OpenBackend(weights, ordinal, cuda_options); }));
  }
  for (auto& backend : opening) {
    RECKV_ASSIGN_OR_RETURN(backends.emplace_back(), backend.get());
  }
  return backends;
}

}  // namespace reckv
