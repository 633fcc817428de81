// A request's time in the queue, waiting for loads, and computing.
#include "serving/job/phase_timer.h"
#include "tests/serving/engine_test.h"

namespace reckv {
namespace {

using std::chrono::milliseconds;

Time AtMs(int ms) { return Time() + milliseconds(ms); }

std::array<int64_t, 3> PartsInMs(const Timings& timings) {
  constexpr milliseconds kOne(1);
  return {timings.queue / kOne, timings.loads / kOne, timings.compute / kOne};
}

TEST(PhaseTimerTest, EveryMomentCountsOnce) {
  serving::PhaseTimer timer(AtMs(100));
  timer.Enter(&Timings::loads, AtMs(101));
  timer.Enter(&Timings::compute, AtMs(111));
  timer.Enter(&Timings::queue, AtMs(211));
  timer.Enter(&Timings::compute, AtMs(150));  // It cannot change what is already counted.
  EXPECT_THAT(PartsInMs(timer.Read(AtMs(215))), testing::ElementsAre(1, 10, 104));
}

TEST(PhaseTimerTest, AFollowerWaitsForLoadsWhileItsLeaderDoes) {
  serving::PhaseTimer leader(AtMs(0));
  serving::PhaseTimer follower(AtMs(10));
  leader.Enter(&Timings::loads, AtMs(5));
  follower.Follow(leader, AtMs(12));
  leader.Enter(&Timings::queue, AtMs(20));
  leader.Enter(&Timings::loads, AtMs(23));
  EXPECT_THAT(PartsInMs(follower.Read(AtMs(30))), testing::ElementsAre(5, 15, 0));
  follower.Enter(&Timings::compute, AtMs(40));
  EXPECT_THAT(PartsInMs(follower.Read(AtMs(50))), testing::ElementsAre(5, 25, 10));
}

TEST_F(EngineTest, TimingsStartAtTheArrivalAndComeWithOrWithoutAnAnswer) {
  KvCache cache = Open(CpuOptions());
  for (const KvCache* const cached : {static_cast<KvCache*>(nullptr), &cache}) {
    Engine engine = Start(cached, CpuOptions());
    const Time arrived = std::chrono::steady_clock::now() - std::chrono::seconds(1);
    Timings answered;
    Timings shed;
    engine.Submit(
        NewRequest(40), kNoDeadline,
        [&](const Result<Answer>& answer) { EXPECT_EQ(answer->timings.total(), answered.total()); },
        arrived, &answered);
    engine.Submit(
        NewRequest(40), arrived, [](const Result<Answer>& answer) { EXPECT_FALSE(answer.ok()); },
        arrived, &shed);
    engine.Close();
    for (const Timings& timings : {answered, shed}) {
      EXPECT_GE(timings.queue, std::chrono::seconds(1));
      EXPECT_EQ(timings.loads.count(), 0);
      EXPECT_GT(timings.compute.count(), 0);
      EXPECT_LE(timings.total(), std::chrono::steady_clock::now() - arrived);
    }
    EXPECT_EQ(answered.batch_size, 1);
    EXPECT_EQ(shed.batch_size, 0);
  }
}

TEST_F(EngineTest, ASlowDiskCountsAsLoadsInAPassBeforeOneAndBehindOtherLoads) {
  const Request slow = NewRequest(40);
  Options options;
  WithSlowUser(slow, options);
  options.gpu_cache_gb = BlocksInGiB(TestConfig(), kPageSize, 45);  // Two may load at once.
  KvCache cache = Open(options);
  Engine engine = Start(&cache, options);
  const Time start = std::chrono::steady_clock::now();
  std::array<Timings, 3> ended;
  std::vector<Ticket> tickets;
  for (Timings& timings : ended)
    tickets.push_back(engine.Submit(
        slow, kNoDeadline, [](const auto&) {}, std::nullopt, &timings));
  Await([&] { return engine.Stats().running == 1; });
  // However slow the machine is, the disk has most of the time.
  std::this_thread::sleep_for(10 * (std::chrono::steady_clock::now() - start) + milliseconds(100));
  for (; !tickets.empty(); tickets.pop_back()) tickets.back().Cancel();
  engine.Close();
  for (const Timings& timings : ended) EXPECT_GT(timings.loads, timings.queue + timings.compute);
}

TEST_F(EngineTest, APauseForShorterWorkCountsAsQueue) {
  Engine engine = Start(nullptr, CpuOptions());
  Request huge = NewRequest(400);
  huge.candidates.resize(kMaxCandidates);
  Timings paused;
  const Ticket ticket = engine.Submit(
      huge, kNoDeadline, [](const auto&) {}, std::nullopt, &paused);
  Await([&] { return engine.Stats().running == 1; });
  Duration others = {};
  for (const Request& request : NewUsers(5, 200))
    others += Must(engine.Submit(request).answer.get()).timings.compute;
  ticket.Cancel();
  engine.Close();
  EXPECT_GT(paused.queue, others / 4);  // They are hashed and ranked beside it.
  EXPECT_EQ(paused.loads.count(), 0);
}

}  // namespace
}  // namespace reckv
