// Copies between simulated GPUs, when NCCL fails, stalls or deadlocks.
#include <cuda_runtime.h>

#include <latch>
#include <thread>

#include "device/cuda/api.h"
#include "tests/cuda/devices.h"
#include "tests/cuda/models.h"
#include "tests/cuda/sim/simulator.h"
#include "tests/cuda/targets.h"

namespace reckv {
namespace {

using testing::HasSubstr;
using PeerFaults = TargetTest;

constexpr int kBothGpus[] = {0, 1};

TEST_F(PeerFaults, APeerCopyThatFailsOrStallsEndsWithAnErrorAndClosesTheLinks) {
  for (const auto fault :
       {sim::NcclFault::kRefusesCalls, sim::NcclFault::kFailsLater, sim::NcclFault::kStalls}) {
    sim::SetNcclFault(sim::NcclFault::kNone);
    CopyBench bench(Must(cuda::OpenGpus(kBothGpus, kSmallPool, std::chrono::milliseconds(20))));
    sim::SetNcclFault(fault);
    const Result<FencePtr> first = bench.device(1).CopyFromPeer(bench.device(0), bench.Across(0));
    const Result<FencePtr> second = bench.device(0).CopyFromPeer(bench.device(1), bench.Across(0));
    EXPECT_FALSE(Await(first).ok());
    EXPECT_FALSE(Await(second).ok());
    EXPECT_FALSE(bench.device(0).ReachesPeers());
    EXPECT_THAT(TakeWarnings(), HasSubstr("lower tiers"));

    // Nothing of the failed copies lands on top of their replacement.
    ASSERT_OK(Await(bench.device(1).Upload(bench.Whole(bench.source()))));
    EXPECT_OK(cuda::OpenGpus({{1}}, kSmallPool));  // Closing this drains the whole GPU.
    ASSERT_OK(Await(bench.device(1).Download(bench.Whole(bench.sink()))));
    EXPECT_TRUE(bench.SinkEqualsSource());
  }
}

// Has another thread make `call` just when a message from GPU 1 is half launched.
Status CopyBeside(CopyBench& bench, const std::function<void()>& call) {
  std::jthread other;
  sim::BetweenNcclLaunches([&] {
    std::latch started(1);
    other = std::jthread([&] {
      started.count_down();
      call();
    });
    started.wait();
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  });
  return Await(bench.device(0).CopyFromPeer(bench.device(1), bench.Across(0)));
}

TEST_F(PeerFaults, OurAllocationsWaitUntilNcclHasLaunchedBothSides) {
  CopyBench bench(Must(cuda::OpenGpus(kBothGpus, kSmallPool, std::chrono::seconds(5))));
  cuda::DeviceMemory device;
  cuda::PinnedMemory pinned;
  EXPECT_OK(CopyBeside(bench, [&] { device = Must(cuda::AllocateDevice(1, 64)); }));
  EXPECT_OK(CopyBeside(bench, [&] { pinned = Must(cuda::AllocatePinned(1, 64)); }));
  EXPECT_OK(CopyBeside(bench, [&] { device = nullptr; }));
  EXPECT_OK(CopyBeside(bench, [&] { pinned = nullptr; }));
}

TEST_F(PeerFaults, ALongAllocationOfOursFailsOneCopyAndNotTheLinks) {
  CopyBench bench(Must(cuda::OpenGpus(kBothGpus, kSmallPool, std::chrono::seconds(5))));
  const auto copy = [&] {
    return Await(bench.device(0).CopyFromPeer(bench.device(1), bench.Across(0)));
  };
  {
    const std::shared_lock pinning(cuda::AllocatorLock());
    std::jthread([&] {
      EXPECT_TRUE(Fails(copy(), StatusCode::kUnavailable, "an allocation"));
    }).join();
  }
  for (int tries = 0; tries < 3000 && !bench.device(0).ReachesPeers(); ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  EXPECT_TRUE(bench.device(0).ReachesPeers());
  EXPECT_OK(copy());
}

TEST_F(PeerFaults, AnApplicationsFreeThatDeadlocksNcclEndsWithTheDeadline) {
  CopyBench bench(Must(cuda::OpenGpus(kBothGpus, kSmallPool, std::chrono::milliseconds(300))));
  void* const memory = Must(cuda::AllocateDevice(0, 64)).release();
  EXPECT_TRUE(Fails(CopyBeside(bench, [&] { EXPECT_EQ(cudaFree(memory), cudaSuccess); }),
                    StatusCode::kUnavailable, "did not finish in time"));
  EXPECT_THAT(TakeWarnings(), HasSubstr("lower tiers"));
}

TEST_F(PeerFaults, WithoutWorkingNcclBlocksComeFromTheHostTier) {
  const std::pair<bool, sim::NcclFault> cases[] = {{false, sim::NcclFault::kNone},
                                                   {true, sim::NcclFault::kRefusesCalls},
                                                   {true, sim::NcclFault::kFailsLater}};
  for (const auto& [has_nccl, fault] : cases) {
    sim::Reset({.has_nccl = has_nccl});
    const Options options = TinyOptions("cuda:0,1");
    CheckedModel model(TinyConfig(), options);
    KvCache cache = Must(KvCache::Open(options, model->kv_layout()));
    const std::vector<Request> users = WarmUsersOneByOne(model, cache);
    sim::SetNcclFault(fault);
    const TokenCounts tokens = model.Check(users, &cache);
    EXPECT_GT(tokens.cpu, 0);
    EXPECT_EQ(tokens.computed, 0);
    EXPECT_EQ(cache.Stats().peer_blocks, 0);
    EXPECT_THAT(TakeWarnings(), HasSubstr("lower tiers"));
  }
}

}  // namespace
}  // namespace reckv
