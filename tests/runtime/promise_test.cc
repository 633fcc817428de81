// Ways in which a hit could be wrong, a forgotten user could stay, or the cache could cost more
// time than it saves, although no disk or device is at fault. On the fake machine.
#include <list>
#include <numeric>

#include "runtime/index/forget_log.h"
#include "tests/support/cache_test.h"

namespace reckv {
namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;
using std::chrono::seconds;

constexpr StatusCode kExhausted = StatusCode::kResourceExhausted;

class PromiseTest : public CacheTest {
 protected:
  PromiseTest() {
    machine.emplace(/*seed=*/1);
    layout.head_dim = 512;  // 128 KiB a layer, so each layer is a read of its own.
    Size(16, 32, 64);
  }

  template <typename Call>
  Duration Timed(const Call& call) {
    cache();
    const Time began = machine->now();
    call();
    return machine->now() - began;
  }
  // Runs `call` once, as another thread would while this one waits in the cache.
  void Meanwhile(std::function<void()> call) {
    machine->while_waiting = [call = std::move(call)]() mutable {
      if (call) std::exchange(call, nullptr)();
    };
  }
  uint64_t StoredBlocks() {
    Must(cache().Flush());
    const BlockCounts blocks = stats().blocks;
    return blocks.gpu + blocks.cpu + blocks.ssd;
  }
  void ExpectNoTimeouts() {
    EXPECT_EQ(stats().load_timeouts, 0);
    EXPECT_EQ(stats().io_errors, 0);
    EXPECT_EQ(stats().ssd_folders_down, 0);
  }

  const ToyHistory history = HistoryOf(1, 256);
  const ComputeCost cost = {.seconds_per_token = 4e-6};  // About 1 ms for that history.
};

TEST_F(PromiseTest, CallerThatIgnoresAReplanCannotCommit) {
  for (int bad_layer = 0; bad_layer < layout.num_layers; ++bad_layer) {
    Must(cache().Forget(history.user));
    Place(history, Tier::kSsd);
    for (int slot = 0; slot < 8; ++slot) FlipByte(kDataFileName, LayerOffset(slot, bad_layer));
    options.ssd_read_mb_per_s = 20;  // So that the earlier layers are handed out first.
    Close();
    ToyPass pass = Begin({history});
    while (!pass.ran_all_layers()) {
      const bool ignored = pass.replans() > 0;
      const Status status = pass.RunLayerCarelessly();
      EXPECT_TRUE(ignored ? Fails(status, kInvalid, "restart at layer 0") : IsOk(status));
    }
    EXPECT_EQ(pass.replans(), 1);
    EXPECT_TRUE(Fails(pass.step().Commit(), kInvalid)) << bad_layer;
    EXPECT_TRUE(Fails(pass.step().WaitLayer(0), kInvalid, "cannot be committed"));
  }
}

TEST_F(PromiseTest, CallerThatOnlyWaitsAgainAfterAReplanStoresNothing) {
  Place(history, Tier::kSsd);
  FlipByte(kDataFileName, LayerOffset(0, 0));
  ToyPass pass = Begin({history});
  for (int layer = 0; layer < layout.num_layers; ++layer) {
    while (Must(pass.step().WaitLayer(layer)).replan) {
    }
  }
  EXPECT_OK(pass.step().Commit());
  EXPECT_EQ(Serve(history), (TokenCounts{.gpu = 224, .computed = 32}));
}

TEST_F(PromiseTest, SkippingALayerSpoilsTheStepButWaitingTwiceDoesNot) {
  Place(history, Tier::kCpu);
  ToyPass careless = Begin({history});
  ToyPass careful = Begin({history});
  EXPECT_OK(careless.step().WaitLayer(0));
  EXPECT_TRUE(Fails(careless.step().WaitLayer(2), kInvalid, "before layer 1"));
  EXPECT_TRUE(Fails(careless.Finish(), kInvalid, "before layer 1"));
  EXPECT_TRUE(Fails(careless.step().Commit(), kInvalid, "before layer 1"));
  for (const int layer : {0, 0, 1, 0, 2}) EXPECT_OK(careful.step().WaitLayer(layer));
  EXPECT_OK(careful.step().Commit());
}

TEST_F(PromiseTest, NewArithmeticMissesEvenUnderAGivenModelVersion) {
  options.model_version = "named";
  Place(history, Tier::kSsd);
  for (const uint32_t version : {1, 0}) {
    Close();
    layout.arithmetic_version = version;
    EXPECT_EQ(Begin({history}).tokens().ssd, version == 0 ? 256 : 0);
  }
}

TEST_F(PromiseTest, RequestThatWaitsForRoomDuringForgetStoresNothing) {
  std::optional<ToyPass> holder = Begin({HistoryOf(2, 512)});
  Meanwhile([&] {
    Must(cache().Forget(history.user));
    holder.reset();
  });
  EXPECT_EQ(Serve(history), (TokenCounts{.computed = 256}));
  EXPECT_EQ(StoredBlocks(), 0);
}

TEST_F(PromiseTest, RequestThatArrivedBeforeForgetEndedStoresNothingOfThatUser) {
  Place(history, Tier::kSsd);
  const Time arrived = machine->now();
  Meanwhile([&] { Serve(history); });
  ASSERT_OK(cache().Forget(history.user));
  ASSERT_OK(Begin({history, HistoryOf(2, 128)}, {.arrived = arrived}).Finish());
  EXPECT_EQ(StoredBlocks(), 3 * 4);
  Serve(history);
  EXPECT_EQ(StoredBlocks(), 3 * 12);
}

TEST_F(PromiseTest, AHugeForgetCoversItsUsersUntilItReturnsAndSparesTheRest) {
  std::vector<UserId> users(70'000);
  std::iota(users.begin(), users.end(), 1000);
  users[0] = history.user;
  ToyPass bystander = Begin({HistoryOf(2, 128)});
  Time last_yield;
  machine->while_yielding = [&] { last_yield = machine->now(); };
  ASSERT_OK(cache().ForgetUsers(users));
  machine->while_yielding = nullptr;
  ASSERT_OK(Begin({history}, {.arrived = last_yield}).Finish());
  ASSERT_OK(bystander.Finish());
  EXPECT_EQ(StoredBlocks(), 3 * 4);
}

TEST(ForgetLogTest, RequestOlderThanItsMemoryCountsAsForgotten) {
  ForgetLog log(/*capacity=*/1);
  const auto at = [](int second) { return Time(seconds(second)); };
  for (const UserId user : {1, 2, 3}) log.End(log.Begin(Owners({&user, 1})), at(10 * user));
  EXPECT_TRUE(log.ForgottenSince(1, at(9)));
  EXPECT_FALSE(log.ForgottenSince(1, at(11)));
  EXPECT_TRUE(log.ForgottenSince(3, at(29)));
  EXPECT_FALSE(log.ForgottenSince(4, at(29)));
}

TEST_F(PromiseTest, WaitForRoomEndsOnceItHasCostWhatTheHitsWouldSave) {
  Place(history, Tier::kCpu);
  const ToyPass holder = Begin({HistoryOf(2, 512)});
  machine->Run(milliseconds(10));
  const auto wait_of = [&](const ToyHistory& wanted) {
    return Timed([&] {
      EXPECT_TRUE(Fails(ToyPass(layout, {wanted}).Begin(cache(), {.cost = cost}), kExhausted));
    });
  };
  EXPECT_THAT(wait_of(history),
              testing::AllOf(testing::Gt(microseconds(1000)), testing::Lt(microseconds(1100))));
  EXPECT_LT(wait_of(HistoryOf(3, 256)), microseconds(20));  // A miss,
  EXPECT_LT(wait_of(HistoryOf(3, 2)), microseconds(20));    // and one under the floor.
}

TEST_F(PromiseTest, ReplanWaitsForRoomNoLongerThanItsHitsWouldSave) {
  Size(8, 32, 64);
  Place(history, Tier::kSsd);
  FlipByte(kDataFileName, LayerOffset(0, 0));
  ToyPass pass = Begin({history}, {.cost = cost});
  const ToyPass sharer = Begin({history});
  EXPECT_LT(Timed([&] { EXPECT_TRUE(Fails(pass.RunLayer(), kExhausted)); }), milliseconds(5));
}

// At a GPU's pace, where the history takes 1 ms to compute and far less to load.
class QuickWorkTest : public PromiseTest {
 protected:
  QuickWorkTest() {
    options.restore = Restore::kAuto;
    layout.head_dim = 16;
    Size(16, 32, 64);
    Place(history, Tier::kSsd);
  }
};

TEST_F(QuickWorkTest, AHungDiskCostsLittleMoreThanTheUncachedTime) {
  machine->disk_fault = [](int, const IoRequest&) { return DiskFault{DiskFault::kHang}; };
  int announced = 0;
  const BeginOptions begin = {.cost = cost, .on_loaded = [&] { ++announced; }};
  EXPECT_LT(Timed([&] { EXPECT_EQ(Serve(history, begin).ssd, 0); }), microseconds(1600));
  EXPECT_EQ(stats().late_loads, 1);
  EXPECT_EQ(announced, 1);  // Once it has given up, the step has nothing left to wait for.
  machine->disk_fault = nullptr;
  machine->Unhang();
}

TEST_F(QuickWorkTest, ThreadsThatLoseTheirCoresForAMomentCauseNoReplan) {
  ToyPass pass = Begin({history}, {.cost = cost});
  const TokenCounts planned = pass.tokens();
  ASSERT_GT(planned.ssd, 0);
  machine->threads_starve_until = machine->now() + microseconds(1600);
  EXPECT_GT(Timed([&] { EXPECT_OK(pass.Finish()); }), microseconds(1500));
  EXPECT_EQ(pass.tokens(), planned);
}

TEST_F(PromiseTest, MissWaitsForWriteBacksSoThatASmallPoolStoresEveryone) {
  for (UserId user = 0; user < 3; ++user) Serve(HistoryOf(user, 512), {.cost = cost});
  EXPECT_EQ(stats().requests, 3);
}

TEST_F(PromiseTest, MissKeepsItsPlaceWhileTheStepsAheadKeepEnding) {
  std::list<ToyPass> ahead;
  for (UserId user = 2; user < 10; ++user) ahead.push_back(Begin({HistoryOf(user, 64)}));
  ahead.pop_front();
  machine->while_waiting = [&] {
    machine->Run(milliseconds(1));
    if (!ahead.empty()) ahead.pop_front();
  };
  EXPECT_GT(Timed([&] { Serve(HistoryOf(1, 512), {.cost = cost}); }), milliseconds(6));
  machine->while_waiting = nullptr;
}

TEST_F(PromiseTest, NewcomersOvertakeAWaiterOnlyWithPagesThatItCanSpare) {
  std::optional<ToyPass> holder = Begin({HistoryOf(2, 256)});
  std::list<ToyPass> newcomers;
  Meanwhile([&] {
    for (int i = 0; i < 4; ++i)
      newcomers.push_back(Begin({HistoryOf(3, 32)}, {.max_wait = milliseconds(0)}));
    ToyPass one_too_many(layout, {HistoryOf(3, 32)});
    EXPECT_TRUE(Fails(one_too_many.Begin(cache(), {.max_wait = milliseconds(1)}), kExhausted));
    holder.reset();
  });
  EXPECT_EQ(Serve(HistoryOf(1, 384)).computed, 384);
}

TEST_F(PromiseTest, StoppedProcessDoesNotEndAWaitForRoom) {
  std::optional<ToyPass> holder = Begin({HistoryOf(2, 512)});
  machine->StopProcess(seconds(60), /*looks=*/10);
  machine->while_waiting = [&, turns = 0]() mutable {
    if (machine->stopped > seconds(0) && ++turns == 2) holder.reset();
  };
  EXPECT_EQ(Serve(history).computed, 256);
  machine->while_waiting = nullptr;
}

TEST_F(PromiseTest, ControlThreadNeverSleepsThroughAPacedRead) {
  options.ssd_read_mb_per_s = 150;
  machine->longest_look = milliseconds(1);
  for (int i = 0; i < 30; ++i) {
    Place(history, Tier::kSsd);
    machine->longest_idle = {};
    Serve(history);
    ASSERT_LT(machine->longest_idle, milliseconds(1));
  }
}

TEST_F(PromiseTest, FlushEndsThoughReadsHoldEverySlotOfTheDisk) {
  layout.head_dim = 16;
  Size(64, 16, 4);
  Place(HistoryOf(1, 128), Tier::kSsd);
  machine->disk_bytes_per_second = static_cast<double>(image().image_bytes()) / 50e-3;
  std::optional<ToyPass> reading;
  const Time calm_at = machine->now() + seconds(30);
  machine->while_waiting = [&, next = Time()]() mutable {
    if (machine->now() < next || machine->now() > calm_at) return;
    next = machine->now() + milliseconds(20);
    reading.reset();
    reading = Begin({HistoryOf(1, 128)});
  };
  machine->while_waiting();
  Serve(HistoryOf(2, 128));
  EXPECT_OK(cache().Flush());
  machine->while_waiting = nullptr;
  EXPECT_LT(machine->now(), calm_at);
  EXPECT_EQ(stats().skipped_write_backs, 4);
}

class BusyDiskTest : public PromiseTest {
 protected:
  BusyDiskTest() {
    layout.head_dim = 16;
    Size(64, 16, 256);
    for (UserId user = 0; user < kUsers; ++user) Place(HistoryOf(user, 256), Tier::kSsd);
    machine->disk_bytes_per_second = 1e6;
  }
  ~BusyDiskTest() override { machine->while_waiting = nullptr; }

  // Steps ask for more than the disk can give, and user 0's prefetch has to queue behind them.
  void RushAndPrefetch() {
    machine->while_waiting = [this, next = Time(), user = UserId{0}]() mutable {
      if (machine->now() < next || user > 300) return;
      next = machine->now() + milliseconds(100);
      if (steps_.size() == 4) steps_.pop_front();
      steps_.push_back(Begin({HistoryOf(1 + user++ % (kUsers - 1), 256)}));
    };
    machine->while_waiting();
    cache().Prefetch({0, HistoryOf(0, 256).tokens});
  }

 private:
  static constexpr UserId kUsers = 24;
  std::list<ToyPass> steps_;
};

TEST_F(BusyDiskTest, PrefetchGetsItsShareAndFlushEnds) {
  RushAndPrefetch();
  EXPECT_LT(Timed([&] { EXPECT_OK(cache().Flush()); }), seconds(3));
  EXPECT_EQ(stats().prefetched_blocks, 8);
  ExpectNoTimeouts();
}

TEST_F(BusyDiskTest, ForgetDoesNotWaitForItsUsersPrefetch) {
  RushAndPrefetch();
  EXPECT_OK(cache().Forget(0));
  EXPECT_EQ(stats().prefetched_blocks, 0);
  EXPECT_FALSE(HasBytesOf(folder.path(), 0));
  ExpectNoTimeouts();
}

TEST_F(PromiseTest, APrefetchIsNoLongerUrgentOnceItsStepHasGone) {
  Size(64, 128, 128);
  const ToyHistory long_one = HistoryOf(1, 48 * 32);
  const ToyHistory short_one = HistoryOf(2, 128);
  Place(long_one, Tier::kSsd);
  Place(short_one, Tier::kSsd);
  machine->disk_bytes_per_second = static_cast<double>(image().image_bytes()) / 10e-3;
  cache().Prefetch({long_one.user, long_one.tokens});
  Begin({long_one});
  EXPECT_LT(Timed([&] { EXPECT_EQ(Serve(short_one).ssd, 128); }), milliseconds(150));
  ASSERT_OK(cache().Flush());
  EXPECT_EQ(stats().prefetched_blocks, 48);
}

TEST_F(PromiseTest, WaitingInLineIsNoTimeout) {
  options.load_timeout_ms = 100;
  Size(64, 0, 64);
  for (UserId user = 0; user < 8; ++user) Place(HistoryOf(user, 256), Tier::kSsd);
  machine->disk_bytes_per_second = 5e6;  // It is given far more than it can do within a timeout.
  std::list<ToyPass> passes;
  for (UserId user = 0; user < 8; ++user) passes.push_front(Begin({HistoryOf(user, 256)}));
  for (ToyPass& pass : passes) EXPECT_OK(pass.Finish());
  EXPECT_EQ(stats().tokens.ssd, 8 * 256);
  ExpectNoTimeouts();
}

TEST_F(PromiseTest, WaitingBehindWritesIsNoTimeout) {
  options.load_timeout_ms = 100;
  Size(32, 64, 64);
  Place(history, Tier::kSsd);
  machine->disk_bytes_per_second = 10e6;
  Serve(HistoryOf(2, 512));
  machine->Run(milliseconds(5));
  EXPECT_EQ(Serve(history), (TokenCounts{.ssd = 256}));
  ExpectNoTimeouts();
}

TEST_F(PromiseTest, ReadsOfEverySlotAndWritesOfEveryHostPageDoNotWaitForEachOther) {
  Size(32, 1, 8);
  for (int delay_us = 0; delay_us < 40; delay_us += 5) {
    for (const UserId user : {1, 2}) Must(cache().Forget(user));
    Place(history, Tier::kSsd);
    Serve(HistoryOf(2, 256));
    machine->Run(microseconds(delay_us));
    Serve(history);
  }
  ExpectNoTimeouts();
}

TEST_F(PromiseTest, FlushBehindALoadThatHoldsEveryHostPageIsNoTimeout) {
  options.ssd_read_mb_per_s = 0.02;
  Size(32, 4, 64);
  Place(history, Tier::kSsd);
  const ToyPass loading = Begin({history});
  machine->Run(seconds(25));
  Serve(HistoryOf(2, 128));
  EXPECT_OK(cache().Flush());
  ExpectNoTimeouts();
}

TEST_F(PromiseTest, ForgetBehindALongLineOfReadsIsNoTimeout) {
  options.ssd_read_mb_per_s = 0.1;
  Place(history, Tier::kSsd);
  ToyPass pass = Begin({history});
  EXPECT_GT(Timed([&] { EXPECT_OK(cache().Forget(history.user)); }), seconds(20));
  EXPECT_OK(pass.Finish());
  ExpectNoTimeouts();
}

TEST_F(PromiseTest, WaitingInLineAtTheRemoteStoreIsNoTimeout) {
  options.remote_url = "redis://store.invalid";
  options.load_timeout_ms = 300;
  Size(128, 0, 0);
  for (UserId user = 0; user < 16; ++user) Place(HistoryOf(user, 256), Tier::kSsd);
  machine->remote_bytes_per_second = 50e6;
  std::list<ToyPass> passes;
  for (UserId user = 0; user < 16; ++user) passes.push_front(Begin({HistoryOf(user, 256)}));
  for (ToyPass& pass : passes) EXPECT_OK(pass.Finish());
  EXPECT_EQ(stats().tokens.remote, 16 * 256);
  ExpectNoTimeouts();
}

TEST_F(PromiseTest, ReadThatHangsOnABusyDiskStillTimesOut) {
  options.load_timeout_ms = 200;
  Size(64, 32, 64);
  const ToyHistory other = HistoryOf(2, 1024);
  Place(history, Tier::kSsd);
  Place(other, Tier::kSsd);
  machine->disk_bytes_per_second = 10e6;
  machine->disk_fault = [first = true](int, const IoRequest&) mutable {
    return std::exchange(first, false) ? DiskFault{DiskFault::kHang} : DiskFault{};
  };
  ToyPass pass = Begin({history});
  const ToyPass busy = Begin({other});
  EXPECT_LT(Timed([&] { EXPECT_OK(pass.Finish()); }), milliseconds(250));
  EXPECT_EQ(stats().load_timeouts, 1);
  machine->Unhang();
}

TEST_F(PromiseTest, StoppedProcessIsNoTimeout) {
  for (int looks = 0; looks < 200; looks += 4) {
    machine->StopProcess(seconds(60), looks);
    Place(history, Tier::kSsd);
    machine->StopProcess(seconds(60), looks);
    EXPECT_EQ(Serve(history), (TokenCounts{.ssd = 256}));
    machine->StopProcess(seconds(60), looks);
    ASSERT_OK(cache().Forget(history.user));
  }
  EXPECT_GT(machine->stopped, std::chrono::minutes(60));
  ExpectNoTimeouts();
}

class SlowMomentTest : public PromiseTest {
 protected:
  SlowMomentTest() {
    options.restore = Restore::kAuto;
    Place(history, Tier::kSsd);
  }

  // A request that takes 3 ms to load and 26 to compute, and the pause after it.
  uint64_t LoadedTokens() {
    for (const Tier tier : {Tier::kGpu, Tier::kCpu}) Must(cache().Evict(tier));
    const TokenCounts tokens = Serve(history, {.cost = ComputeCost{100e-6}});
    machine->Run(milliseconds(10));
    return tokens.ssd;
  }
};

TEST_F(SlowMomentTest, OneOutlierChangesNoLaterPlan) {
  for (int i = 0; i < 100; ++i) ASSERT_EQ(LoadedTokens(), 256);
  machine->disk_fault = [](int, const IoRequest&) { return DiskFault{DiskFault::kHang}; };
  EXPECT_EQ(LoadedTokens(), 0);
  machine->Run(milliseconds(500));
  machine->disk_fault = nullptr;
  machine->Unhang();
  machine->Run(milliseconds(10));
  for (int i = 0; i < 5; ++i) EXPECT_EQ(LoadedTokens(), 256);
}

TEST_F(SlowMomentTest, PlannerIsBackSoonAfterASlowSpell) {
  for (int i = 0; i < 100; ++i) ASSERT_EQ(LoadedTokens(), 256);
  machine->disk_bytes_per_second = 10e6;
  for (int i = 0; i < 40; ++i) LoadedTokens();
  EXPECT_LT(LoadedTokens(), 128);
  machine->disk_bytes_per_second = 1e9;
  // The disk still owes what it was given while it was slow.
  EXPECT_LT(Timed([&] {
              while (LoadedTokens() < 256) {
              }
            }),
            milliseconds(300));
}

}  // namespace
}  // namespace reckv
