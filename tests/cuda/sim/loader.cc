// Answers dlopen and dlsym, which the linker's --wrap sends here, with the simulated libraries.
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

extern "C" {

void* __real_dlopen(const char* path, int flags);
void* __real_dlsym(void* handle, const char* symbol);

void* __wrap_dlopen(const char* path, int flags) {
  const std::string_view name = path != nullptr ? path : "";
  if (name.ends_with("libcuda.so.1")) return &driver;
  if (name.ends_with("libcublasLt.so.13")) {
    return reckv::sim::Call()->setup.has_cublas ? &cublas : nullptr;
  }
  if (name.ends_with("libnccl.so.2")) return reckv::sim::Call()->setup.has_nccl ? &nccl : nullptr;
  return __real_dlopen(path, flags);
}

void* __wrap_dlsym(void* handle, const char* symbol) {
  for (const Library* library : {&driver, &cublas, &nccl}) {
    if (handle == library) return library->contains(symbol) ? library->at(symbol) : nullptr;
  }
  return __real_dlsym(handle, symbol);
}

}  // extern "C"
