// Answers dlopen and dlsym, which the build renames to these, with the simulated libraries.
#include <cublasLt.h>
#include <cuda.h>
#include <nccl.h>

#include <map>
#include <string_view>

#include "tests/cuda/sim/machine.h"

namespace {

using Library = std::map<std::string_view, void*>;

#define SYMBOL(name) \
  { #name, reinterpret_cast < void*>(name) }

Library driver = {SYMBOL(cuDevicePrimaryCtxGetState)};

Library cublas = {SYMBOL(cublasLtCreate),
                  SYMBOL(cublasLtDestroy),
                  SYMBOL(cublasLtGetStatusString),
                  SYMBOL(cublasLtMatmul),
                  SYMBOL(cublasLtMatmulAlgoGetHeuristic),
                  SYMBOL(cublasLtMatmulDescCreate),
                  SYMBOL(cublasLtMatmulDescDestroy),
                  SYMBOL(cublasLtMatmulDescSetAttribute),
                  SYMBOL(cublasLtMatmulPreferenceCreate),
                  SYMBOL(cublasLtMatmulPreferenceDestroy),
                  SYMBOL(cublasLtMatmulPreferenceSetAttribute),
                  SYMBOL(cublasLtMatrixLayoutCreate),
                  SYMBOL(cublasLtMatrixLayoutDestroy)};

Library nccl = {SYMBOL(ncclCommAbort),
                SYMBOL(ncclCommGetAsyncError),
                SYMBOL(ncclCommInitRankConfig),
                SYMBOL(ncclGetErrorString),
                SYMBOL(ncclGetUniqueId),
                SYMBOL(ncclGroupEnd),
                SYMBOL(ncclGroupStart),
                SYMBOL(ncclRecv),
                SYMBOL(ncclSend)};

}  // namespace

extern "C" void* SimulatedDlopen(const char* path, int /*flags*/) noexcept {
  const std::string_view name = path;
  const reckv::sim::Call call;
  if (name == "libcuda.so.1") return &driver;
  if (name == "libcublasLt.so.13" && call->setup.has_cublas) return &cublas;
  return name == "libnccl.so.2" && call->setup.has_nccl ? &nccl : nullptr;
}

extern "C" void* SimulatedDlsym(void* handle, const char* symbol) noexcept {
  const Library& library = *static_cast<const Library*>(handle);
  const auto found = library.find(symbol);
  return found != library.end() ? found->second : nullptr;
}
