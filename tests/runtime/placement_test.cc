// Which GPU a step runs on, and which NUMA node its host pages and threads are on.
#include <sched.h>

#include <list>
#include <thread>

#include "device/topology.h"
#include "tests/support/cache_test.h"

namespace reckv {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::Field;

class PlacementTest : public CacheTest {
 protected:
  PlacementTest() {
    machine.emplace(/*seed=*/1, /*gpus=*/2);
    Size(64, 16, 64);
  }

  void GiveEachGpuANode() { machine->topology = {{{.id = 0}, {.id = 1}}}; }
  // Histories here have four blocks.
  static ToyHistory Of(UserId user) { return HistoryOf(user, 128); }
  std::vector<BlockPresence> Peek(UserId user) {
    return Must(cache().Peek({user, Of(user).tokens}));
  }
  void ServeAndFlush(UserId user, size_t gpu) {
    Serve(Of(user), {.device = gpu});
    Must(cache().Flush());
  }
  static auto AllNear(uint64_t gpus) { return Each(Field(&BlockPresence::near_gpus, gpus)); }
};

TEST_F(PlacementTest, UsersSpreadOutAndReturnToTheirGpu) {
  const auto gpu_of = [&](UserId user) {
    ToyPass pass = Begin({Of(user)});
    Must(pass.Finish());
    return pass.step().pool().cuda_device;
  };
  EXPECT_THAT((std::array{gpu_of(1), gpu_of(2), gpu_of(2), gpu_of(1)}), ElementsAre(0, 1, 1, 0));
  EXPECT_EQ(stats().peer_blocks, 0);
}

TEST_F(PlacementTest, ABatchLeavesItsGpuOnlyIfTheQueueThereTakesLongerThanTheMove) {
  ServeAndFlush(1, 0);
  std::list<ToyPass> open;
  while (open.size() < 8) open.push_back(Begin({Of(1)}, {.device = 0}));
  const auto gpu_at = [&](std::optional<ComputeCost> cost) {
    return Begin({Of(1)}, {.cost = cost}).step().pool().cuda_device;
  };
  EXPECT_EQ(gpu_at(std::nullopt), 0);
  EXPECT_EQ(gpu_at(ComputeCost{.other_seconds = 1e-6}), 0);
  EXPECT_EQ(gpu_at(ComputeCost{.other_seconds = 1e-3}), 1);
}

TEST_F(PlacementTest, ADeviceOutOfRangeIsRefused) {
  EXPECT_TRUE(Fails(ToyPass(layout, {Of(1)}).Begin(cache(), {.device = 2}), kInvalid, "0 to 1"));
}

TEST_F(PlacementTest, AStepThatWaitsForOneGpuHoldsUpNoneForAnother) {
  std::optional<ToyPass> holder = Begin({HistoryOf(1, 64 * 32)}, {.device = 0});
  machine->while_waiting = [&] {
    if (!holder) return;
    Begin({HistoryOf(3, 64 * 32)}, {.max_wait = std::chrono::milliseconds(0), .device = 1});
    holder.reset();
  };
  EXPECT_EQ(Serve(Of(2), {.device = 0}).computed, 128);
  machine->while_waiting = nullptr;
}

TEST_F(PlacementTest, PeekNamesTheGpusThatHoldOrLoadABlock) {
  EXPECT_THAT(Peek(1), Each(Field(&BlockPresence::gpus, 0)));
  ServeAndFlush(1, 1);
  EXPECT_THAT(Peek(1), Each(Field(&BlockPresence::gpus, 0b10)));
  EXPECT_THAT(Peek(1), AllNear(0b11));
  ASSERT_OK(cache().Evict(Tier::kGpu));
  const ToyPass loading = Begin({Of(1)}, {.device = 0});
  EXPECT_THAT(Peek(1), Each(Field(&BlockPresence::gpus, 0b01)));
  EXPECT_THAT(Peek(1), Each(Field(&BlockPresence::on_gpu, false)));
}

TEST_F(PlacementTest, KeptKeysServeOnlyTheHistoryThatTheyWereMadeFor) {
  ServeAndFlush(1, 0);
  HistoryKeys keys;
  const ToyHistory known = Of(1);
  const ToyHistory unknown = Of(2);
  const auto is_found = [&](UserId user, const ToyHistory& history) {
    return Must(cache().Peek({.user = user, .tokens = history.tokens, .keys = &keys}))
        .back()
        .on_gpu;
  };
  EXPECT_THAT((std::array{is_found(1, known), is_found(1, known), is_found(2, known),
                          is_found(1, known), is_found(1, unknown)}),
              ElementsAre(true, true, false, true, false));
}

TEST_F(PlacementTest, DownloadsAndReadsTakePagesOfTheirGpusNode) {
  GiveEachGpuANode();
  for (UserId user = 0; user < 12; ++user) {
    const size_t gpu = (user + 1) / 2 % 2;
    ServeAndFlush(user, gpu);
    EXPECT_THAT(Peek(user), AllNear(uint64_t{1} << gpu)) << user;
  }
  for (const Tier tier : {Tier::kGpu, Tier::kCpu}) ASSERT_OK(cache().Evict(tier));
  EXPECT_EQ(Serve(Of(0), {.device = 1}).ssd, 128);
  EXPECT_THAT(Peek(0), AllNear(0b10));
}

TEST_F(PlacementTest, OneBusyGpuKeepsUsingTheWholeHostTier) {
  GiveEachGpuANode();
  Size(64, 16, 0);
  for (UserId user = 0; user < 20; ++user) ServeAndFlush(user, 1);
  ptrdiff_t recent_blocks = 0;
  for (UserId user = 12; user < 20; ++user)
    recent_blocks += std::ranges::count(Peek(user), true, &BlockPresence::below);
  EXPECT_EQ(recent_blocks, 16);
}

TEST(TopologyTest, NodesShareTheHostTierByTheirGpus) {
  const Topology topology = {{{.id = 0}, {.id = 1}, {.id = 2, .gives_memory = false}, {.id = 5}}};
  EXPECT_THAT(topology.SplitHost({{5, 0, 5, 2, 5, kAnyNode}}, 100),
              ElementsAre(HostZone{0, 25, 0b10}, HostZone{5, 100, 0b10101}));
  EXPECT_THAT(topology.SplitHost({{2, kAnyNode}}, 100), ElementsAre(HostZone{kAnyNode, 100, 0b11}));
  EXPECT_THAT(Topology().SplitHost({{0, 0}}, 100), ElementsAre(HostZone{kAnyNode, 100, 0b11}));
}

TEST(TopologyTest, AThreadIsBoundOnlyToCpusThatItAlreadyHas) {
  std::jthread([] {
    const auto cpus = [] {
      cpu_set_t allowed;
      sched_getaffinity(0, sizeof(allowed), &allowed);
      return CPU_COUNT(&allowed);
    };
    const int before = cpus();
    const int own = sched_getcpu();
    const Topology topology = {{{0, {own, CPU_SETSIZE - 1}}, {1, {CPU_SETSIZE - 1}}}};
    for (const int node : {1, 7, kAnyNode}) topology.BindThread(node);
    EXPECT_EQ(cpus(), before);
    topology.BindThread(0);
    EXPECT_EQ(cpus(), 1);
    EXPECT_EQ(sched_getcpu(), own);
  });
}

}  // namespace
}  // namespace reckv
