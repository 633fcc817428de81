// What the real CUDA libraries can show without a GPU.
#include <dlfcn.h>

#include <cstdlib>

#include "device/cuda/peer_links.h"
#include "device/cuda/shared_library.h"
#include "device/device_choice.h"
#include "hstu/backend/cuda/linears.h"
#include "tests/cuda/targets.h"
#include "tests/support/temp_folder.h"

namespace reckv::cuda {
namespace {

TEST(RealLibraries, CublasLtHasOurFunctionsAndTakesOurDescriptors) {
  if (const auto library = OpenCublasLt(); !library.ok())
    GTEST_SKIP() << library.status().message();
  EXPECT_OK(CheckCublasLt({DType::kBf16, DType::kFp32, 256, 1024, 2048, 4096}));
  EXPECT_OK(CheckCublasLt({DType::kFp32, DType::kFp32, 16, 10, 1, 1}));
}

TEST(RealLibraries, NcclHasOurFunctions) {
  if (const auto library = SharedLibrary::Open("libnccl.so.2"); !library.ok()) {
    GTEST_SKIP() << library.status().message();
  }
  const Status status = CheckNccl();
  if (status.message().starts_with("this build")) GTEST_SKIP() << status.message();
  EXPECT_OK(status);
}

TEST(RealLibraries, AreFoundInThePythonEnvironmentsOnThePath) {
  const TempFolder folder(".");
  const std::filesystem::path root = absolute(folder.path());
  const std::filesystem::path libraries = root / "lib/python3.12/site-packages/nvidia/cu13/lib";
  create_directories(libraries);
  create_directory(root / "bin");
  Dl_info any_library;
  ASSERT_NE(dladdr(dlsym(RTLD_DEFAULT, "cos"), &any_library), 0);
  create_symlink(any_library.dli_fname, libraries / "libfrom_pip.so.1");

  const std::string path = std::getenv("PATH");
  const auto found_through = [](const std::string& programs) {
    setenv("PATH", ("/absent:" + programs).c_str(), 1);
    return SharedLibrary::Open("libfrom_pip.so.1").ok();
  };
  EXPECT_FALSE(found_through(root / "bin"));
  folder.Write("bin/python3", "");
  EXPECT_FALSE(found_through(relative(root / "bin")));
  EXPECT_TRUE(found_through(root / "bin"));
  setenv("PATH", path.c_str(), 1);
}

TEST(RealLibraries, WithoutAGpuAutoTakesTheCpuAndCudaIsRefused) {
  const Result<int> gpus = CountGpus();
  if (gpus.ok()) GTEST_SKIP() << "this machine has a GPU";
  EXPECT_TRUE(Must(ChooseDevice("auto")).is_cpu());
  EXPECT_TRUE(Fails(ChooseDevice("cuda"), StatusCode::kInvalidArgument, gpus.status().message()));
}

}  // namespace
}  // namespace reckv::cuda
