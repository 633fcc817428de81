// How large the SSD's reads are, which of them are merged, and where blocks are laid for that.
#include "runtime/plan/read_schedule.h"
#include "tests/support/cache_test.h"

namespace reckv {
namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;
using testing::Each;
using testing::ElementsAre;

// The layers in each read, for a load of 8 layers that takes 8 s.
std::vector<int> LayersOfReads(const PassPace& pass, int least = 1, int most = 8) {
  const ReadSchedule schedule({0, 0.125, least, most}, /*blocks=*/64, /*layers=*/8, pass);
  std::vector<int> layers;
  for (int first = 0; first < 8; first = schedule.EndOf(first))
    layers.push_back(schedule.EndOf(first) - first);
  return layers;
}

TEST(ReadScheduleTest, ReadsAreSmallOnlyWhereThePassWouldWait) {
  EXPECT_THAT(LayersOfReads({0, 16, 16}), ElementsAre(1, 2, 4, 1));
  EXPECT_THAT(LayersOfReads({0, 80, 80}), ElementsAre(1, 7));
  EXPECT_THAT(LayersOfReads({0, 4, 4}), ElementsAre(4, 2, 1, 1));
  EXPECT_THAT(LayersOfReads({0, 8, 8}), Each(1));
  EXPECT_THAT(LayersOfReads({0, 0, INFINITY}), Each(1));
  EXPECT_THAT(LayersOfReads({0, 0, 0}), ElementsAre(8));
  EXPECT_THAT(LayersOfReads({/*queued_seconds=*/8, 8, 8}), ElementsAre(8));
  EXPECT_THAT(LayersOfReads({0, 8, 8}, /*least=*/3), ElementsAre(3, 3, 2));
  EXPECT_THAT(LayersOfReads({0, 0, 0}, /*least=*/1, /*most=*/0), Each(1));
}

TEST(ReadScheduleTest, ThePassEndsNoLaterThanThePlannerSays) {
  const std::vector<RestoreItem> items(64, {.compute_seconds = 1e9, .route = RouteFromTier(0)});
  for (const int least : {1, 2, 4}) {
    for (const double queued : {0.0, 3.0, 20.0}) {
      for (double pass = 0.01; pass < 200; pass *= 1.3) {
        double arrived = 0;
        double end = queued;
        for (const int layers : LayersOfReads({queued, pass, pass}, least)) {
          arrived += layers;
          end = std::max(end, arrived) + layers * pass / 8;
        }
        const RestoreCosts costs = {{}, {{0, 0.125, least}}, 8, pass, queued};
        const double planned = queued + PlanRestore(costs, items).seconds;
        EXPECT_LE(end, 1.02 * planned) << least << " " << queued << " " << pass;
      }
    }
  }
}

class ReadsTest : public CacheTest {
 protected:
  ReadsTest() {
    machine.emplace(/*seed=*/1);
    layout.head_dim = 512;  // Each of the three layers has 128 KiB.
    Size(16, 32, 32);
  }

  // Runs `load` on the history, and gives the number of layers in each read that the disk saw.
  std::vector<size_t> ReadsOf(const std::function<void()>& load) {
    Must(cache().Evict(Tier::kGpu));
    Must(cache().Evict(Tier::kCpu));
    std::vector<size_t> layers;
    machine->disk_fault = [&](int, const IoRequest& request) {
      if (request.op != IoOp::kRead) return DiskFault{};
      layers.push_back(request.size() / image().layer_bytes());
      const uint64_t bad = LayerOffset(/*slot=*/2, /*layer=*/1);
      return request.offset <= bad && bad < request.offset + request.size() ? fault : DiskFault{};
    };
    load();
    machine->disk_fault = nullptr;
    return layers;
  }
  std::vector<size_t> ReadsOfStep(const BeginOptions& begin) {
    return ReadsOf([&] { served = Serve(history, begin); });
  }

  const ToyHistory history = HistoryOf(1, 256);
  const BeginOptions queued = {.queued_seconds = 1};
  DiskFault fault;  // It meets each read of the third slot's second layer.
  TokenCounts served;
};

TEST_F(ReadsTest, AWaitingDeviceGetsOneLayerFirstAndOthersGetNeighbouringBlocksTogether) {
  Place(history, Tier::kSsd);
  EXPECT_THAT(ReadsOfStep({.cost = ComputeCost{.other_seconds = 1}}),
              ElementsAre(1, 1, 1, 1, 1, 1, 1, 1, 2, 2, 2, 2, 2, 2, 2, 2));
  EXPECT_THAT(ReadsOfStep(queued), ElementsAre(12, 12));
  EXPECT_EQ(served, (TokenCounts{.ssd = 256}));
  const auto prefetch = [&] {
    cache().Prefetch({history.user, history.tokens});
    Must(cache().Flush());
  };
  EXPECT_LT(ReadsOf(prefetch).size(), 8);
  EXPECT_EQ(Serve(history), (TokenCounts{.cpu = 256}));
}

TEST_F(ReadsTest, ASlowLinkKeepsItsReadsSmall) {
  options.ssd_read_mb_per_s = 20;
  Place(history, Tier::kSsd);
  EXPECT_EQ(ReadsOfStep(queued), std::vector<size_t>(24, 1));
}

TEST_F(ReadsTest, ACallerThatStatesNoCostIsJudgedByItsLastSteps) {
  machine->copies_with_cpu = true;
  Place(history, Tier::kSsd);
  EXPECT_THAT(ReadsOfStep({}), Each(1));
  EXPECT_THAT(ReadsOfStep({}), ElementsAre(12, 12));
  ReadsOf([&] {
    ToyPass pass = Begin({history});
    for (; !pass.ran_all_layers(); machine->Run(milliseconds(2))) Must(pass.RunLayer());
    Must(pass.Finish());
  });
  EXPECT_THAT(ReadsOfStep({}), Each(1));
}

TEST_F(ReadsTest, TheQuickPassOfAShortHistoryDoesNotStandForALongOne) {
  machine->copies_with_cpu = true;
  machine->disk_bytes_per_second = 2e9;
  options.prefix_cache_min_tokens = 32;
  const ToyHistory one_block = HistoryOf(2, 32);
  Place(history, Tier::kSsd);
  Place(one_block, Tier::kSsd);
  ToyPass pass = Begin({one_block});
  for (; !pass.ran_all_layers(); machine->Run(microseconds(100))) Must(pass.RunLayer());
  Must(pass.Finish());
  ASSERT_EQ(pass.tokens(), (TokenCounts{.ssd = 32}));
  EXPECT_EQ(ReadsOfStep({}), std::vector<size_t>(24, 1));
}

TEST_F(ReadsTest, AFaultInAMergedReadCostsOnlyItsOwnBlock) {
  Place(history, Tier::kSsd);
  fault = {DiskFault::kShort};
  EXPECT_GT(ReadsOfStep(queued).size(), 2);
  EXPECT_EQ(served, (TokenCounts{.ssd = 256}));

  fault = {DiskFault::kError, EIO};
  EXPECT_THAT(ReadsOfStep(queued), ElementsAre(12, 12, 3, 3, 3, 3));
  EXPECT_EQ(served, (TokenCounts{.ssd = 224, .computed = 32}));
  EXPECT_EQ(stats().io_errors, 1);

  fault = {};
  Must(cache().Flush());
  FlipByte(kDataFileName, LayerOffset(/*slot=*/5, /*layer=*/1));
  ReadsOfStep(queued);
  EXPECT_EQ(served, (TokenCounts{.ssd = 224, .computed = 32}));
  EXPECT_EQ(stats().corrupt_blocks, 1);
}

// Writes end out of turn, so a full tier's victims are not quite in the order of their slots.
TEST_F(ReadsTest, HistoriesStaySideBySideAsAFullTierTurnsOver) {
  layout.head_dim = 16;
  Size(64, 64, 512);
  for (UserId user = 2; user < 100; ++user) Place(HistoryOf(user, 32 * 12), Tier::kSsd);
  const ToyHistory last = HistoryOf(1, 32 * 12);
  Place(last, Tier::kSsd);
  EXPECT_EQ(ReadsOf([&] { served = Serve(last, queued); }).size(), 2);
  EXPECT_EQ(served.ssd, last.tokens.size());
}

}  // namespace
}  // namespace reckv
