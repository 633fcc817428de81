// The real engine, cache and threads over several devices that work beside the host.
#include "base/units.h"
#include "benchmarks/paced/paced_gpu.h"
#include "tests/serving/engine_test.h"

namespace reckv::bench {
namespace {

class PacedEngineTest : public testing::Test {
 protected:
  static constexpr int kEvents = 100;
  static constexpr int kBlocks = (2 * kEvents + 1) / kPageSize;

  void Start(int gpu_users, Restore restore) {
    options_.gpu_cache_gb = BlocksInGiB(TestConfig(), kPageSize, gpu_users * (kBlocks + 1));
    options_.restore = restore;
    cache_.emplace(Must(machine_.OpenCache(options_, model_.kv_layout())));
    engine_.emplace(Must(Engine::Start(model_, &*cache_, options_)));
    for (int i = 0; i < 12; ++i) users_.push_back(RandomRequest(weights_, kEvents, 8, random_));
  }

  const PacedMachine machine_{3, {.bus_bytes_per_second = 100e6}};
  Options options_ = CpuOptions();
  const Weights weights_ = Must(RandomWeights(TestConfig(), 1));
  const Model model_ = Must(machine_.OpenModel(weights_, options_));
  std::optional<KvCache> cache_;
  std::optional<Engine> engine_;
  std::vector<Request> users_;
  std::mt19937_64 random_{1};
};

TEST_F(PacedEngineTest, NewUsersAreSpreadAndComeBackToTheirBlocks) {
  Start(/*gpu_users=*/5, Restore::kLoad);  // So they fit only if they are spread.
  for (const Request& user : users_) Must(engine_->Submit(user).answer.get());
  std::ranges::shuffle(users_, random_);
  for (const Request& user : users_)
    EXPECT_EQ(Must(engine_->Submit(user).answer.get()).tokens.gpu, kBlocks * kPageSize);
  EXPECT_EQ(cache_->Stats().peer_blocks, 0);
}

TEST_F(PacedEngineTest, PrefetchedUsersAreSpreadAndTheirRequestsFindThem) {
  Start(/*gpu_users=*/5, Restore::kLoad);
  {
    const BusyDevice first(0), second(1), third(2);
    for (const Request& user : users_) EXPECT_OK(engine_->Prefetch(user));
  }
  AwaitPrefetches(*engine_);
  std::ranges::shuffle(users_, random_);
  for (const Request& user : users_)
    EXPECT_EQ(Must(engine_->Submit(user).answer.get()).tokens.gpu, kBlocks * kPageSize);
  EXPECT_EQ(cache_->Stats().peer_blocks, 0);
  EXPECT_EQ(engine_->Stats().prefetches, PrefetchStats{.used = 12});
}

// The history is one piece, and the model's estimates put half of its pass down to its tokens.
TEST(PacedPrefetchTest, ARequestFollowsAPieceThatIsNearlyDoneAndStopsOneThatHasJustBegun) {
  constexpr double kPassSeconds = 0.25;
  ModelConfig config = TestConfig();
  config.num_layers = 16;
  const PacedMachine machine(1, {.pass_seconds = kPassSeconds});
  const Weights weights = Must(RandomWeights(config, 1));
  const Model model = Must(machine.OpenModel(weights, CpuOptions()));
  KvCache cache = Must(machine.OpenCache(CpuOptions(), model.kv_layout()));
  Engine engine = Must(Engine::Start(model, &cache, CpuOptions()));
  std::mt19937_64 random(1);
  serving::DeviceUse& use = serving::DeviceUse::Of(0);
  const auto take_turn = [&] { return use.TakeTurn(Time::max(), [] { return false; }); };
  for (const double done : {0.01, 0.65}) {
    const Request user = RandomRequest(weights, 16, 8, random);
    const double before = machine.Counts().busy_seconds;
    ASSERT_TRUE(take_turn());
    EXPECT_OK(engine.Prefetch(user));
    // Spare work and this thread take turns, so it gets no further than is wanted.
    while (machine.Counts().busy_seconds - before < done * kPassSeconds) {
      use.EndTurn();
      ASSERT_TRUE(take_turn());
    }
    EXPECT_EQ(Must(engine.Submit(user).answer.get()).tokens.gpu, done > 0.5 ? 32 : 0);
    use.EndTurn();
  }
  EXPECT_GE(engine.Stats().prefetches.late, 1);
}

TEST_F(PacedEngineTest, EveryRequestEndsOnceAmongLoadsLongWorkDeadlinesAndCancels) {
  for (const Restore restore : {Restore::kLoad, Restore::kAuto}) {
    Start(/*gpu_users=*/3, restore);
    constexpr int kRequests = 300;
    std::array<std::atomic<int>, kRequests> ends = {};
    std::vector<Ticket> tickets;
    for (int i = 0; i < kRequests; ++i) {
      Request request = users_[random_() % users_.size()];
      if (i % 50 == 0) request.candidates.resize(40'000);
      EXPECT_OK(engine_->Prefetch(users_[random_() % users_.size()]));
      const bool hurried = i % 7 == 3;
      const bool cancelled = i % 5 == 0;
      const Deadline soon = std::chrono::steady_clock::now() + std::chrono::milliseconds(i % 20);
      tickets.push_back(engine_->Submit(request, hurried ? soon : kNoDeadline,
                                        [=, &ends](const Result<Answer>& answer) {
                                          ++ends[i];
                                          EXPECT_TRUE(answer.ok() || hurried || cancelled) << i;
                                        }));
      if (i % 5 == 4) tickets[5 * (random_() % (i / 5 + 1))].Cancel();
    }
    engine_->Close();
    EXPECT_EQ(std::count(ends.begin(), ends.end(), 1), kRequests);
    const EngineStats stats = engine_->Stats();
    EXPECT_EQ(stats.answered + stats.shed + stats.cancelled, kRequests);
    EXPECT_EQ(stats.queued + stats.running, 0);
    EXPECT_OK(cache_->Flush());
    EXPECT_EQ(cache_->Stats().leased_blocks, 0);
  }
}

}  // namespace
}  // namespace reckv::bench
