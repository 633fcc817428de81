// Choosing between loading and recomputing, and the limits on the disk, on an invented clock.
#include "runtime/plan/restore_planner.h"
#include "tests/support/cache_test.h"

namespace reckv {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;

// The default model with a history of 64 blocks, all in one tier.
struct Machine {
  ComputeCost compute;
  double bus_bytes_per_second;
  double ssd_bytes_per_second;

  RestoreSplit Plan(Source source, std::vector<RestoreItem>* sorted = nullptr) const {
    const RestoreCosts costs = {.bus = {20e-6, kMiB / bus_bytes_per_second},
                                .tiers = {{100e-6, kMiB / ssd_bytes_per_second}},
                                .layers = 8,
                                .fixed_compute_seconds = compute.other_seconds};
    std::vector<RestoreItem> items;
    for (int block = 63; block >= 0; --block) {
      items.push_back({static_cast<size_t>(block), compute.Seconds({block * 32, block * 32 + 32}),
                       source == Source::kSsd ? RouteFromTier(0) : Route::kBus});
    }
    SortByWorthRecomputing(costs, items);
    if (sorted != nullptr) *sorted = items;
    return PlanRestore(costs, items);
  }
  double NoCacheSeconds() const { return compute.other_seconds + compute.Seconds({0, 2048}); }
};

constexpr Machine kTwoCores = {{300e-6, 100e-9, 0.13}, 10e9, 5e9};
constexpr Machine kH100 = {{0.2e-6, 0.05e-9, 0.3e-3}, 50e9, 6.5e9};

TEST(RestorePlannerTest, SlowComputeLoadsEverything) {
  EXPECT_EQ(kTwoCores.Plan(Source::kCpu).recompute, 0);
  EXPECT_EQ(kTwoCores.Plan(Source::kSsd).recompute, 0);
}

TEST(RestorePlannerTest, H100RecomputesPartOfAHostHitAndNearlyAllOfAnSsdHit) {
  const RestoreSplit host = kH100.Plan(Source::kCpu);
  EXPECT_THAT(host.recompute, testing::AllOf(testing::Gt(24), testing::Lt(48)));
  EXPECT_LT(host.seconds, 0.9 * kH100.NoCacheSeconds());
  EXPECT_GE(kH100.Plan(Source::kSsd).recompute, 60);
}

TEST(RestorePlannerTest, RecomputesTheFrontAndNeverLosesToEitherExtreme) {
  Machine machine = kTwoCores;
  size_t recomputed_before = 64;
  for (double speed = 1e5; speed < 1e10; speed *= 1.5) {
    machine.ssd_bytes_per_second = speed;
    std::vector<RestoreItem> items;
    const RestoreSplit split = machine.Plan(Source::kSsd, &items);
    const double load_seconds = machine.compute.other_seconds + 64 * kMiB / speed;
    EXPECT_LE(split.seconds, 1.001 * std::min(machine.NoCacheSeconds(), load_seconds));
    EXPECT_LE(split.recompute, std::exchange(recomputed_before, split.recompute));
    EXPECT_TRUE(std::ranges::is_sorted(items, std::less(), &RestoreItem::id));
  }
}

TEST(RestorePlannerTest, GivesUpSsdBlocksBeforeCheaperHostBlocks) {
  const RestoreCosts costs = {.bus = {0, 1e-4}, .tiers = {{0, 1e-2}}, .layers = 8};
  std::vector<RestoreItem> items = {{0, 1e-3, Route::kBus}, {1, 2e-3, RouteFromTier(0)}};
  SortByWorthRecomputing(costs, items);
  EXPECT_EQ(items[0].id, 1);
  EXPECT_EQ(PlanRestore(costs, items).recompute, 1);
}

class RestoreTest : public CacheTest {
 protected:
  RestoreTest() {
    machine.emplace(/*seed=*/1);
    options.restore = Restore::kAuto;
    layout.head_dim = 512;
    Size(32, 64, 64);
  }

  // Serves `history` from the SSD with kernels that take the time that they state.
  std::pair<TokenCounts, double> TimedServe() {
    Must(cache().Evict(Tier::kGpu));
    Must(cache().Evict(Tier::kCpu));
    const Time began = machine->now();
    ToyPass pass = Begin({history}, {.cost = cost});
    while (!pass.ran_all_layers()) {
      const int replans = pass.replans();
      Must(pass.RunLayer());
      if (pass.replans() > replans) continue;
      machine->Run(
          FromSeconds((cost.other_seconds + pass.tokens().computed * cost.seconds_per_token) / 3));
    }
    Must(pass.Finish());
    return {pass.tokens(), ToSeconds(machine->now() - began)};
  }

  const ToyHistory history = HistoryOf(1, 512);  // 6 MiB.
  const ComputeCost cost = {.seconds_per_token = 1e-3, .other_seconds = 0.05};
  const double no_cache_seconds = 0.562;
};

TEST_F(RestoreTest, AdaptsWhenTheDiskSlowsDownAndWhenItRecovers) {
  Place(history, Tier::kSsd);
  EXPECT_EQ(TimedServe().first, (TokenCounts{.ssd = 512}));

  machine->disk_bytes_per_second = 100e3;
  EXPECT_LT(TimedServe().second, 2.1 * no_cache_seconds);
  EXPECT_EQ(stats().late_loads, 1);
  for (int i = 0; i < 3; ++i) EXPECT_LT(TimedServe().second, 1.02 * no_cache_seconds);
  machine->Run(seconds(90));  // The reads that were abandoned end, and are measured.
  for (int i = 0; i < 3; ++i) EXPECT_LT(TimedServe().second, 1.02 * no_cache_seconds);

  machine->disk_bytes_per_second = 1e9;
  machine->Run(seconds(90));
  for (int i = 0; i < 4; ++i) TimedServe();
  EXPECT_EQ(TimedServe().first, (TokenCounts{.ssd = 512}));
}

TEST_F(RestoreTest, SplitBeatsBothWhereLoadingAndComputingTakeAsLong) {
  options.ssd_read_mb_per_s = 6 / no_cache_seconds;
  Place(history, Tier::kSsd);
  const auto [tokens, took] = TimedServe();
  EXPECT_GT(tokens.ssd, 0);
  EXPECT_LT(took, no_cache_seconds / 1.4);
  EXPECT_EQ(stats().replans, 0);
}

TEST(RestorePlannerTest, LayersThatArriveTogetherGiveNothingToOverlap) {
  // Loading takes twice as long as computing.
  RestoreCosts costs = {.tiers = {{.seconds_per_block = 2e-3}}, .layers = 8};
  const std::vector<RestoreItem> items(64, {.compute_seconds = 1e-3, .route = RouteFromTier(0)});
  EXPECT_LT(PlanRestore(costs, items).recompute, 50);
  costs.tiers[0].layers_per_transfer = 16;
  EXPECT_EQ(PlanRestore(costs, items).recompute, 64);
}

TEST_F(RestoreTest, PrefixOnlySplitKeepsAPrefix) {
  options.ssd_read_mb_per_s = 6 / no_cache_seconds;
  Place(history, Tier::kSsd);
  ToyPass pass = Begin({history}, {.cost = cost, .prefix_only = true});
  const std::vector<TokenRange>& compute = pass.step().plan().compute[0];
  ASSERT_EQ(compute.size(), 1);
  EXPECT_GT(compute[0].begin, 0);
  EXPECT_EQ(compute[0].end, 512);
}

TEST_F(RestoreTest, ReadLimitHoldsOverEveryStretchOfTime) {
  options.restore = Restore::kLoad;
  options.ssd_read_mb_per_s = 20;
  Place(history, Tier::kSsd);
  machine->Run(seconds(10));  // Idle time must not be saved up.
  const Time began = machine->now();
  double bytes = 0;
  machine->disk_fault = [&](int, const IoRequest& request) {
    bytes += static_cast<double>(request.size());
    EXPECT_LE(bytes, 20.0 * kMiB * (ToSeconds(machine->now() - began) + 0.05));
    return DiskFault{};
  };
  EXPECT_EQ(Serve(history), (TokenCounts{.ssd = 512}));
  EXPECT_LT(machine->now() - began, milliseconds(310));
  Close();
}

TEST_F(RestoreTest, PrefetchReturnsAtOnceAndRankingFindsTheBlocksInMemory) {
  Place(history, Tier::kSsd);
  const Time began = machine->now();
  cache().Prefetch({history.user, history.tokens});
  EXPECT_EQ(machine->now(), began);
  ASSERT_OK(cache().Flush());
  EXPECT_EQ(stats().prefetched_blocks, 16);
  EXPECT_EQ(Serve(history), (TokenCounts{.cpu = 512}));
}

TEST_F(RestoreTest, RequestJoinsAPrefetchMidwayAndOvertakesAnothersPrefetch) {
  options.restore = Restore::kLoad;
  machine->disk_bytes_per_second = 100e6;
  const ToyHistory other = HistoryOf(2, 512);
  Place(history, Tier::kSsd);
  Place(other, Tier::kSsd);
  Place(other, Tier::kSsd);  // This one reads, which shows the cache how slow the disk is.
  cache().Prefetch({history.user, history.tokens});
  machine->Run(milliseconds(20));

  const Time began = machine->now();
  EXPECT_EQ(Serve(other), (TokenCounts{.ssd = 512}));
  EXPECT_LT(machine->now() - began, milliseconds(75));  // Its own reads take 64.
  const TokenCounts joined = Serve(history);
  EXPECT_GT(joined.cpu, 0);
  EXPECT_GT(joined.ssd, 0);
  EXPECT_EQ(stats().ssd_bytes_read, 48 * image().image_bytes());
}

class WriteBudgetTest : public CacheTest {
 protected:
  WriteBudgetTest() {
    machine.emplace(/*seed=*/1);
    options.ssd_write_gb_per_day = ToGiB(64 * image().image_bytes());
  }
};

TEST_F(WriteBudgetTest, NoDayExceedsTheBudgetAndLittleOfItIsWasted) {
  options.ssd_admission = SsdAdmission::kAll;
  for (UserId hour = 0; hour < 24; ++hour) {
    Place(HistoryOf(hour, 640), Tier::kSsd);
    machine->Run(std::chrono::hours(1));
  }
  EXPECT_LE(stats().ssd_bytes_written, 64 * image().image_bytes());
  EXPECT_GE(stats().ssd_bytes_written, 60 * image().image_bytes());
  EXPECT_GT(stats().ssd_blocks_refused, 0);
}

TEST_F(WriteBudgetTest, OneTimeVisitorsCannotSpendWhatReturningUsersNeed) {
  for (UserId user = 0; user < 10; ++user) Place(HistoryOf(user, 256), Tier::kSsd);
  Serve(HistoryOf(9, 256));
  Place(HistoryOf(9, 256), Tier::kSsd);
  EXPECT_EQ(Serve(HistoryOf(9, 256)), (TokenCounts{.ssd = 256}));
  EXPECT_EQ(Serve(HistoryOf(8, 256)), (TokenCounts{.computed = 256}));
}

TEST_F(CacheTest, WeightedEvictionKeepsAReturningUserThroughAScan) {
  Size(32, 0, 0);
  for (const Eviction eviction : {Eviction::kLru, Eviction::kWeighted}) {
    Close();
    options.eviction = eviction;
    Serve(HistoryOf(0, 256));
    Serve(HistoryOf(0, 256));
    for (UserId user = 1; user < 6; ++user) Serve(HistoryOf(user, 256));
    EXPECT_EQ(Serve(HistoryOf(0, 256)).gpu, eviction == Eviction::kLru ? 0 : 256);
  }
}

}  // namespace
}  // namespace reckv
