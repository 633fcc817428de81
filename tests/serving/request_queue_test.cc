// The engine's policy in simulated time.
#include <gmock/gmock.h>

#include <algorithm>
#include <random>

#include "benchmarks/paced/simulated_engine.h"

namespace reckv::bench {
namespace {

using Kind = SimulatedRequest::Kind;
using Reason = serving::RequestQueue::Reason;
using Visit = SimulatedRequest;
using Visits = std::vector<Visit>;

// Estimates for the default model, with one drive. Neither is a measurement.
constexpr MachineCosts kLikeH100 = {0.33e-3, 0.44e-3, 0.5e-3, 9.6e-3, 8192, true};
constexpr MachineCosts kLikeCpu = {5e-3, 100e-3, 500e-3, 30e-3, 512, false};
constexpr int64_t kHuge = 1 << 22;

SimulatedRun Serve(const MachineCosts& costs, Visits visits) {
  SimulatedRun run = SimulateEngine(costs, std::move(visits));
  EXPECT_THAT(run.faults, testing::IsEmpty());
  return run;
}

Visits Burst(int count, Kind kind, size_t devices = 1) {
  return PoissonRequests(count, INFINITY, devices, {kind});
}

// Of the answered requests that are like `like`.
double P99(const Visits& visits, const Visit& like = {}) {
  std::vector<double> latencies;
  for (const Visit& visit : visits) {
    if (!visit.dropped && visit.kind == like.kind && visit.candidates == like.candidates &&
        visit.scans == like.scans) {
      latencies.push_back(visit.latency());
    }
  }
  std::ranges::sort(latencies);
  return latencies.at(latencies.size() * 99 / 100);
}

double Capacity(const MachineCosts& costs) {
  const int count = 480 * static_cast<int>(costs.devices);
  return count / Serve(costs, Burst(count, Kind::kHit, costs.devices)).seconds;
}

int64_t Dropped(const Visits& visits) {
  return std::ranges::count_if(visits,
                               [](const Visit& visit) { return visit.dropped.has_value(); });
}

class EachMachine : public testing::TestWithParam<MachineCosts> {
 protected:
  double TurnSeconds() const {
    return costs_.fixed_seconds +
           (costs_.hit_seconds - costs_.fixed_seconds) * costs_.batch_tokens / 256;
  }

  MachineCosts costs_ = GetParam();
};

TEST_P(EachMachine, ALoneRequestStartsAtOnceAndIsNoSlowerThanRecomputing) {
  costs_.noise = 0;
  for (const Kind kind : {Kind::kHit, Kind::kLoad, Kind::kMiss}) {
    const Visit visit = Serve(costs_, {{kind}}).requests[0];
    EXPECT_EQ(visit.starts, 0);
    EXPECT_LE(visit.latency(),
              1.001 * (costs_.hit_seconds + (kind == Kind::kHit ? 0 : costs_.history_seconds)));
  }
}

// Each kind runs once without a deadline, and then with no more time than that took. The estimates
// are off by up to a factor of 2, and other kinds have run in between.
TEST_P(EachMachine, AnIdleEngineShedsNothingThatItCouldHaveAnsweredInTime) {
  costs_.noise = 0;
  std::mt19937_64 random(1);
  for (const double slowness : {0.51, 1.0, 2.0}) {
    costs_.slowness = slowness;
    costs_.may_recompute = random() % 2 == 0;
    Visits visits(120);
    for (size_t i = 0; i < visits.size(); ++i) {
      visits[i] = {.kind = static_cast<Kind>(random() % 3),
                   .arrives = 1000.0 * i,
                   .candidates = int64_t{1} << random() % 18,
                   .scans = random() % 2 == 0};
    }
    const Visits unhurried = Serve(costs_, visits).requests;
    for (size_t i = 0; i < visits.size(); ++i) visits[i].deadline = 1.001 * unhurried[i].latency();
    EXPECT_EQ(Dropped(Serve(costs_, visits).requests), 0) << slowness;
  }
}

TEST_P(EachMachine, WorkThatCannotBeInTimeIsShedAtOnceOrAtItsDeadline) {
  const double seconds = Serve(costs_, {{.candidates = kHuge}}).seconds;
  for (const Visit& hopeless : {Visit{.deadline = seconds / 10, .candidates = kHuge},
                                Visit{.deadline = costs_.scan_seconds / 10, .scans = true}}) {
    EXPECT_EQ(Serve(costs_, {hopeless}).seconds, 0);
  }
  costs_.slowness = 10;
  const Visit late = Serve(costs_, {{.deadline = seconds, .candidates = kHuge}}).requests[0];
  EXPECT_EQ(late.dropped, Reason::kDeadline);
  EXPECT_LT(late.latency(), 1.05 * seconds);
}

TEST_P(EachMachine, ALinkAtTheDevicesPaceCostsLittleThroughput) {
  const double capacity = Capacity(costs_);
  costs_.load_seconds = 1 / capacity;
  for (const bool may_recompute : {false, true}) {
    costs_.may_recompute = may_recompute;
    EXPECT_GT(1000 / Serve(costs_, Burst(1000, Kind::kLoad)).seconds, 0.9 * capacity)
        << may_recompute;
  }
}

TEST_P(EachMachine, UnderLoadASlowLinkAndTheDeviceAreBothKeptBusy) {
  costs_.load_seconds = costs_.hit_seconds + costs_.history_seconds;
  const SimulatedRun run = Serve(costs_, Burst(500, Kind::kLoad));
  EXPECT_GT(run.link_seconds, 0.9 * run.seconds);
  EXPECT_GT(run.busy_seconds, 0.9 * run.seconds);
  EXPECT_LT(run.seconds, 0.7 * 500 * costs_.load_seconds);
}

TEST_P(EachMachine, HitsHardlyNoticeOtherUsersSlowLoads) {
  Visits visits = PoissonRequests(4000, 0.3 / costs_.hit_seconds);
  const double resident = P99(Serve(costs_, visits).requests);
  for (size_t i = 0; i < visits.size(); i += 20) visits[i].kind = Kind::kLoad;
  costs_.may_recompute = false;
  // Nor does a disk that falls ever further behind take the whole pool.
  for (const int hits : {30, 300}) {
    costs_.load_seconds = hits * costs_.hit_seconds;
    EXPECT_LT(P99(Serve(costs_, visits).requests), 1.1 * resident) << hits;
  }
}

TEST_P(EachMachine, OverloadKeepsItsThroughputAndItsDeadlines) {
  for (const double slowness : {0.5, 1.0, 2.0}) {
    costs_.slowness = slowness;
    const double capacity = Capacity(costs_);
    const double deadline = 100 / capacity;
    const SimulatedRun run =
        Serve(costs_, PoissonRequests(6000, 2 * capacity, 1, {.deadline = deadline}));
    const auto useful = std::ranges::count_if(run.requests, [&](const Visit& visit) {
      return !visit.dropped && visit.latency() <= deadline;
    });
    EXPECT_GT(useful / run.seconds, 0.9 * capacity) << slowness;
    EXPECT_LE(P99(run.requests), deadline) << slowness;
    const auto shed_late = std::ranges::count_if(
        run.requests, [](const Visit& visit) { return visit.dropped && visit.latency() > 0; });
    EXPECT_LT(shed_late, 300) << slowness;
  }
}

TEST_P(EachMachine, HugeRequestsTakeTheirShareAndShedNobody) {
  costs_.max_wait_seconds = 20 * TurnSeconds();
  const double alone = Serve(costs_, {{.candidates = kHuge / 8}}).seconds;
  Visits visits = PoissonRequests(600, 600 / alone);
  for (size_t i = 0; i < visits.size(); i += 100) visits[i].candidates = 3 * costs_.batch_tokens;
  for (size_t i = 50; i < visits.size(); i += 100) visits[i].kind = Kind::kMiss;
  visits.insert(visits.begin(), {.candidates = kHuge / 8});
  visits = Serve(costs_, visits).requests;
  EXPECT_EQ(Dropped(visits), 0);
  EXPECT_LT(P99(visits), 8 * TurnSeconds());
  EXPECT_LT(visits[0].latency(), 2.1 * alone);
}

TEST_P(EachMachine, ShortRequestsCannotStarveALongOne) {
  const Visit lone = {.candidates = 10 * costs_.batch_tokens};
  Visits visits = Burst(2000, Kind::kHit);
  visits.push_back(lone);
  EXPECT_LT(Serve(costs_, visits).requests.back().latency(), 2.6 * Serve(costs_, {lone}).seconds);
}

TEST_P(EachMachine, CancelledWorkStopsWithinATurn) {
  const SimulatedRun run = Serve(costs_, {{.cancels = 5 * TurnSeconds(), .candidates = kHuge}});
  EXPECT_EQ(run.requests[0].dropped, Reason::kCancelled);
  EXPECT_LT(run.seconds, 6.1 * TurnSeconds());
}

TEST_P(EachMachine, ScansShareTheCatalogueAndLeaveTheDeviceFree) {
  costs_.scan_seconds = 50 * costs_.hit_seconds;
  Visits visits = PoissonRequests(2000, 0.3 / costs_.hit_seconds);
  const double without = P99(Serve(costs_, visits).requests);
  for (size_t i = 0; i < visits.size(); i += 4) visits[i].scans = true;
  visits = Serve(costs_, visits).requests;
  EXPECT_LT(P99(visits), 1.1 * without);
  EXPECT_LT(P99(visits, {.scans = true}), 5 * costs_.scan_seconds);
}

TEST_P(EachMachine, SeveralDevicesShareTheWork) {
  const double one = Capacity(costs_);
  costs_.devices = 4;
  costs_.load_seconds = costs_.history_seconds;
  EXPECT_GT(Capacity(costs_), 3.6 * one);
  // That holds too if one of them has every history.
  EXPECT_GT(1000 / Serve(costs_, Burst(1000, Kind::kHit)).seconds, 1.3 * one);
}

TEST_P(EachMachine, HitsStayWithTheirBlocksUnderAnEvenLoad) {
  const double rate = 0.7 * 8 * Capacity(costs_);
  costs_.devices = 8;
  const Visits visits = Serve(costs_, PoissonRequests(4000, rate, 8)).requests;
  EXPECT_LT(std::ranges::count_if(visits, [](const Visit& one) { return one.device != one.home; }),
            80);
}

// The simulation itself checks that each ends once, and that batches and devices are not
// overfilled.
TEST_P(EachMachine, NobodyStarvesInAnyMix) {
  for (int seed = 0; seed < 30; ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    std::mt19937_64 random(seed);
    MachineCosts costs = costs_;
    costs.devices = 1 + random() % 3;
    costs.pool_histories = 1 + static_cast<int64_t>(random() % 12);
    costs.may_recompute = random() % 2 == 0;
    costs.load_seconds = costs.hit_seconds * static_cast<double>(1 + random() % 8);
    costs.scan_seconds = costs.hit_seconds;
    costs.stage_seconds = costs.hit_seconds / 50;
    costs.noise = 0.5;
    Visits visits = PoissonRequests(300, 1 / costs.hit_seconds, costs.devices);
    for (Visit& visit : visits) {
      visit.kind = static_cast<Kind>(random() % 6 < 4 ? 0 : 1 + random() % 2);
      visit.scans = random() % 8 == 0;
      if (random() % 30 == 0) visit.candidates = costs.batch_tokens << random() % 10;
      if (random() % 8 == 0)
        visit.deadline = costs.hit_seconds * static_cast<double>(random() % 30);
      if (random() % 8 == 0) visit.cancels = costs.hit_seconds * static_cast<double>(random() % 10);
    }
    visits = Serve(costs, visits).requests;
    // At worst each short request takes the link, the device and the host after those before it,
    // and every other class gets as much, and a turn.
    const double worst = 4 * 1.5 * (2 * costs.hit_seconds + costs.history_seconds + TurnSeconds()) +
                         costs.load_seconds;
    for (size_t i = 0; i < visits.size(); ++i) {
      const Visit& visit = visits[i];
      EXPECT_TRUE(!visit.dropped || std::isfinite(visit.deadline) || std::isfinite(visit.cancels));
      const auto ahead = std::count_if(visits.begin(), visits.begin() + i, [&](const Visit& other) {
        return other.ends > visit.arrives;
      });
      EXPECT_TRUE(visit.candidates > 256 || visit.latency() <= (ahead + 2) * worst) << i;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Like, EachMachine, testing::Values(kLikeH100, kLikeCpu),
                         [](const auto& info) { return info.index == 0 ? "H100" : "Cpu"; });

TEST(RequestQueueTest, TheHostPreparesABatchWhileAGpuComputesTheOneBefore) {
  MachineCosts costs = kLikeH100;
  costs.prepare_seconds = costs.commit_seconds = 10e-6;
  const SimulatedRun run = Serve(costs, Burst(2000, Kind::kHit));
  EXPECT_GT(run.busy_seconds, 0.98 * run.seconds);
}

TEST(RequestQueueTest, AShortRequestGoesBetweenTheLayersOfALongOne) {
  Visits visits = PoissonRequests(200, 100 / kLikeCpu.hit_seconds);
  visits.insert(visits.begin(), {Kind::kMiss});
  visits = Serve(kLikeCpu, visits).requests;
  const double miss = kLikeCpu.hit_seconds + kLikeCpu.history_seconds;
  EXPECT_LT(visits[1].starts, miss / 4);
  EXPECT_LT(visits[0].latency(), 2.1 * miss);
}

TEST(RequestQueueTest, AHitThatHasToComputeALongHistoryAfterAllYields) {
  MachineCosts costs = kLikeH100;
  costs.history_seconds = 1;
  // Its load ends behind other work, or an idle device starts it before that.
  for (const int ahead : {200, 0}) {
    Visits visits = Burst(ahead, Kind::kHit);
    visits.push_back({.kind = Kind::kLoad, .load_fails = true});
    for (const Visit& hit : PoissonRequests(500, 500, 1, {.arrives = 0.03})) visits.push_back(hit);
    visits = Serve(costs, visits).requests;
    EXPECT_GT(visits[ahead].latency(), 0.9);
    EXPECT_LT(P99({visits.begin() + ahead, visits.end()}), 0.02) << ahead;
  }
}

TEST(RequestQueueTest, LongLoadsLeaveRoomInThePoolForShortRequests) {
  MachineCosts costs = kLikeH100;
  costs.pool_histories = 12;
  costs.load_seconds = costs.hit_seconds;
  Visits visits(40, {.kind = Kind::kLoad, .candidates = 100'000});
  visits.push_back({.arrives = 0.1});
  const double with_hit = Serve(costs, visits).busy_seconds;
  visits.back().kind = Kind::kMiss;
  EXPECT_LT(with_hit, Serve(costs, visits).busy_seconds - costs.history_seconds / 2);
}

TEST(RequestQueueTest, ALoadThatHidBehindCancelledWorkIsPlannedAgain) {
  Visits visits(60, {.cancels = 1e-6});
  visits.push_back({Kind::kLoad});
  EXPECT_LT(Serve(kLikeH100, visits).requests.back().latency(), kLikeH100.load_seconds / 4);
}

TEST(RequestQueueTest, TheQueueIsBoundedInCountAndInTime) {
  const auto count = [](const MachineCosts& costs, Kind kind, Reason reason) {
    return std::ranges::count(Serve(costs, Burst(30, kind)).requests, reason, &Visit::dropped);
  };
  MachineCosts costs = kLikeCpu;
  costs.max_requests = 10;
  EXPECT_EQ(count(costs, Kind::kHit, Reason::kFull), 20);
  // A request that takes longer than the limit is still served when it need not wait.
  costs.max_wait_seconds = 0.5;
  EXPECT_EQ(count(costs, Kind::kMiss, Reason::kWait), 29);
}

TEST(RequestQueueTest, EstimatesThatShedEverythingAreCorrected) {
  MachineCosts costs = kLikeCpu;
  costs.slowness = 0.1;
  const Visits visits =
      Serve(costs, PoissonRequests(1000, 20, 1, {.deadline = costs.hit_seconds / 3})).requests;
  EXPECT_EQ(visits.front().dropped, Reason::kDeadline);
  EXPECT_LT(Dropped({visits.end() - 100, visits.end()}), 10);
}

// One device with 100 pages and turns of a second, driven by hand.
class QueueByHandTest : public testing::Test {
 protected:
  using Queue = serving::RequestQueue;

  static serving::RequestCost Cost(double turns, int64_t load_pages = 0) {
    return {.pass = {.seconds = turns, .batch_share = turns, .turn_seconds = 1},
            .load_pages = load_pages,
            .recompute_seconds = 1};
  }
  serving::RequestId Admit(const serving::RequestCost& cost) {
    queue_.Admit({.id = ++last_id_, .cost = cost}, now_);
    return last_id_;
  }
  // Throws if the queue wants anything else done.
  template <typename Action>
  Action Next() {
    return std::get<Action>(queue_.Next(0, now_));
  }
  serving::RequestId AdmitAndStage(const serving::RequestCost& cost) {
    const serving::RequestId id = Admit(cost);
    EXPECT_EQ(Next<Queue::Stage>().id, id);
    queue_.Staged(id, /*has_pages=*/true, cost, now_);
    return id;
  }

  Queue queue_{{.requests = 100, .pool_pages = 100}};
  Time now_ = {};
  serving::RequestId last_id_ = 0;
};

TEST_F(QueueByHandTest, ShortRequestsGoOnWhileALongOneWaitsForAnothersPages) {
  AdmitAndStage(Cost(200));
  Next<Queue::Run>();
  const serving::RequestId longer = Admit(Cost(1000));
  EXPECT_EQ(Next<Queue::Stage>().if_full, serving::IfFull::kRetry);
  queue_.NoRoom(longer, now_);
  AdmitAndStage(Cost(0.1));
}

TEST_F(QueueByHandTest, SmallLoadsDoNotOvertakeALargeOneOfAnotherClass) {
  AdmitAndStage(Cost(0.1));
  Next<Queue::Run>();
  const serving::RequestId small = AdmitAndStage(Cost(0.1, 20));
  const serving::RequestId large = Admit(Cost(2, 40));
  Admit(Cost(0.1, 20));
  Next<Queue::Idle>();
  queue_.Loaded(small, /*replans=*/false);
  EXPECT_EQ(Next<Queue::Stage>().id, large);
}

TEST_F(QueueByHandTest, LongWorkLetsARequestGiveUpOnLoadsThatAreOverdue) {
  AdmitAndStage(Cost(1000));
  const auto run = Next<Queue::Run>();
  const serving::RequestId stuck = AdmitAndStage(Cost(0.1, 20));
  queue_.AwaitTurn(run, now_);
  EXPECT_EQ(queue_.Resume(0, now_), run.index);
  now_ += std::chrono::seconds(2);
  queue_.AwaitTurn(run, now_);
  EXPECT_EQ(queue_.Resume(0, now_), std::nullopt);
  const auto streamed = Next<Queue::Run>();
  EXPECT_EQ(queue_.batch(streamed).requests.oldest().id, stuck);
  queue_.AwaitLoad(streamed, now_);
  EXPECT_EQ(queue_.Resume(0, now_), run.index);
}

}  // namespace
}  // namespace reckv::bench
