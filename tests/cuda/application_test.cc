// RecKV in a process that makes CUDA calls of its own.
#include <cuda_runtime.h>

#include <thread>

#include "device/cuda/api.h"
#include "tests/cuda/models.h"
#include "tests/cuda/targets.h"

namespace reckv {
namespace {

using Application = TargetTest;

TEST_F(Application, MayCaptureAGraphBesideARunningCache) {
  const Options options = TinyOptions("cuda");
  CheckedModel model(TinyConfig(), options);
  KvCache cache = Must(KvCache::Open(options, model->kv_layout()));
  const cuda::OwnedStream stream = Must(cuda::MakeStream(0));
  ASSERT_EQ(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeGlobal), cudaSuccess);
  std::jthread([&] {
    const std::vector<Request> users = WarmUsersOneByOne(model, cache);
    EXPECT_OK(cache.Evict(Tier::kGpu));
    EXPECT_EQ(model.Check(users, &cache).computed, 0);
    cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
    cudaThreadExchangeStreamCaptureMode(&mode);
    EXPECT_EQ(mode, cudaStreamCaptureModeGlobal);
  }).join();
  cudaGraph_t graph = nullptr;
  ASSERT_EQ(cudaStreamEndCapture(stream.get(), &graph), cudaSuccess);
  cudaGraphDestroy(graph);
}

TEST_F(Application, MaySynchronizeTheDeviceBesideRequestsOfNewShapes) {
  const Options options = TinyOptions("cuda");
  CheckedModel model(TinyConfig(), options);
  KvCache cache = Must(KvCache::Open(options, model->kv_layout()));
  const std::jthread application([](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::yield())
      ASSERT_EQ(cudaDeviceSynchronize(), cudaSuccess);
  });
  for (int events = 1; events < 100; events += 16)
    model.Check({model.MakeRequest(events, 3)}, &cache);
}

}  // namespace
}  // namespace reckv
