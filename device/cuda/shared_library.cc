#include "device/cuda/shared_library.h"

#include <cuda_runtime.h>
#include <dlfcn.h>
#include <glob.h>

#include <cstdlib>
#include <filesystem>
#include <vector>

#include "absl/strings/str_split.h"

namespace reckv::cuda {
namespace {

// Where pip has put `name`: beside the Python package that holds this code, or in the environment
// of this program, or in one whose programs are on the PATH.
std::vector<std::string> PipCopies(const std::string& name) {
  std::vector<std::string> copies;
  const auto search = [&](const std::filesystem::path& packages) {
    if (packages.is_relative()) return;  // The working directory may be anybody's.
    glob_t found = {};
    glob((packages / "nvidia/*/lib" / name).c_str(), 0, nullptr, &found);
    copies.insert(copies.end(), found.gl_pathv, found.gl_pathv + found.gl_pathc);
    globfree(&found);
  };
  // Only a folder with a Python in it vouches for its parent, which might otherwise be /tmp.
  const auto search_environment = [&](const std::filesystem::path& programs) {
    if (std::error_code ignored; exists(programs / "python3", ignored))
      search(programs / "../lib/python3*/*-packages");
  };
  if (Dl_info self; dladdr(reinterpret_cast<void*>(&PipCopies), &self) != 0) {
    const std::filesystem::path folder = std::filesystem::path(self.dli_fname).parent_path();
    if (folder.parent_path().native().ends_with("-packages")) search(folder.parent_path());
    search_environment(folder);
  }
  if (const char* path = secure_getenv("PATH")) {
    for (const absl::string_view folder : absl::StrSplit(path, ':'))
      search_environment(std::string(folder));
  }
  return copies;
}

}  // namespace

Result<SharedLibrary> SharedLibrary::Open(const std::string& name) {
  const auto open = [](const std::string& path) {
    return dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  };
  if (void* handle = open(name)) return SharedLibrary(name, handle);
  const char* const error = dlerror();
  const std::string reason = error != nullptr ? error : "not found";
  // PyTorch would take over a library that is already loaded, so its own copy comes first.
  std::vector<std::string> paths = PipCopies(name);
  for (const char* folder : {RECKV_CUDA_LIBRARY_DIR "/", "/usr/local/cuda/lib64/"})
    paths.push_back(folder + name);
  for (const std::string& path : paths) {
    if (void* handle = open(path)) return SharedLibrary(name, handle);
  }
  return Unavailable("%s cannot be loaded (%s; is it installed and on LD_LIBRARY_PATH?)", name,
                     reason);
}

Result<void*> SharedLibrary::Address(const char* symbol) const {
  if (void* address = dlsym(handle_, symbol)) return address;
  return Unavailable("%s has no %s; install a newer version", name_, symbol);
}

Result<SharedLibrary> OpenCublasLt() {
  return SharedLibrary::Open(absl::StrFormat("libcublasLt.so.%d", CUDART_VERSION / 1000));
}

}  // namespace reckv::cuda
