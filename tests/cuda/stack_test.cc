// A stack whose caller has its vectors on the GPU.
#include "device/cuda/api.h"
#include "tests/cuda/models.h"
#include "tests/cuda/targets.h"

namespace reckv {
namespace {

using GpuStack = TargetTest;

TEST_F(GpuStack, UsesTheCallersGpuMemoryInStreamOrder) {
  constexpr int kTokens = 33;
  ModelConfig config = StackConfig(TinyConfig());
  config.form.concat_output = true;
  const size_t width = config.hidden_size;
  const size_t bytes = kTokens * width * sizeof(float);
  for (const double audit_share : {0, 1}) {
    Options options = TinyOptions("cuda");
    options.audit_share = audit_share;
    const Stack stack = Must(MakeStack(Must(RandomWeights(config, 1)), options));
    KvCache cache = Must(KvCache::Open(options, stack.kv_layout()));
    const cuda::OwnedStream stream = Must(cuda::MakeStream(0));
    const cuda::PinnedMemory host = Must(cuda::AllocatePinned(0, bytes));
    const cuda::DeviceMemory history = Must(cuda::AllocateDevice(0, bytes));
    const cuda::DeviceMemory state = Must(cuda::AllocateDevice(0, width * sizeof(float)));
    const std::span vectors(reinterpret_cast<float*>(host.get()), kTokens * width);
    std::mt19937_64 random;
    for (float& value : vectors) value = std::normal_distribution<float>()(random);

    StackRequest request = {.history = {history.get(), kTokens},
                            .scaling_seqlen = 3,
                            .states = reinterpret_cast<float*>(state.get()),
                            .cuda_device = 0};
    const auto check = [&](uint64_t reused) {
      ASSERT_EQ(cudaMemcpyAsync(history.get(), host.get(), bytes, cudaMemcpyDefault, stream.get()),
                cudaSuccess);
      const StackAnswer answer = Must(stack.Forward({&request, 1}, &cache, stream.get()))[0];
      EXPECT_EQ(answer.tokens.gpu, reused);
      EXPECT_TRUE(answer.states.empty());
      std::vector<float> states(width);
      ASSERT_EQ(cudaMemcpyAsync(states.data(), state.get(), width * sizeof(float),
                                cudaMemcpyDefault, stream.get()),
                cudaSuccess);
      const StackRequest on_host = {.history = {host.get(), kTokens}, .scaling_seqlen = 3};
      EXPECT_TRUE(StatesNear(states, Must(stack.Forward({&on_host, 1}, nullptr))[0].states, 0.01));
      ASSERT_OK(cache.Flush());
    };
    check(0);
    check(32);
    std::swap(vectors[17 * width], vectors[17 * width + 1]);
    check(16);
    EXPECT_EQ(cache.Stats().audits, 2 * audit_share);

    request.cuda_device = 1;
    EXPECT_THAT(stack.Forward({&request, 1}, &cache).status().message(),
                testing::HasSubstr("on cuda:1"));
  }
}

}  // namespace
}  // namespace reckv
