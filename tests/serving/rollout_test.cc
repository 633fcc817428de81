#include "serving/rollout.h"

#include "serving/spare/spare_work.h"
#include "tests/serving/engine_test.h"

namespace reckv::serving {
namespace {

class RolloutTest : public EngineTest {
 protected:
  size_t Route(const std::vector<Request>& requests, size_t versions = 2) {
    const Time now = std::chrono::steady_clock::now();
    DeviceUse::Of(-1).AddDemand(/*uncached_seconds=*/0.5, now);
    return rollout_.Route(std::span(versions_).first(versions), requests, now);
  }
  static void AwaitWarm(Engine& engine, const Request& user) {
    Await([&] { return Must(SpareWorkOf(engine).CachedTokens(user)) == 40; });
  }

  const Model second_model_ = MakeModel(2);
  const Model third_model_ = MakeModel(3);
  KvCache cache_ = Open(CpuOptions());
  KvCache second_cache_ = Must(cache_.Share(second_model_.kv_layout()));
  KvCache third_cache_ = Must(cache_.Share(third_model_.kv_layout()));
  Engine first_ = Start(&cache_, CpuOptions());
  Engine second_ = Must(Engine::Start(second_model_, &second_cache_, CpuOptions()));
  Engine third_ = Must(Engine::Start(third_model_, &third_cache_, CpuOptions()));
  const std::array<Rollout::Version, 3> versions_ = {{{&first_, 1}, {&second_, 2}, {&third_, 3}}};
  Rollout rollout_;
};

TEST_F(RolloutTest, AUserMovesOnceWarmAndNeverMovesBack) {
  const std::vector<Request> user = NewUsers(1, 20);
  Serve(first_, user);
  {
    const BusyDevice busy;
    EXPECT_EQ(Route(user), 0);
    EXPECT_EQ(Route(user), 0);
    EXPECT_EQ(Route(NewUsers(1, 20)), 1);
  }
  AwaitWarm(second_, user[0]);
  EXPECT_EQ(Route(user), 1);
  const Answer answer = Must(second_.Submit(user[0]).answer.get());
  EXPECT_EQ(answer.tokens.gpu, 40);
  EXPECT_TRUE(
      LogitsIdentical(answer.logits, Must(second_model_.forward_nokvcache(user))[0].logits));
  EXPECT_EQ(second_.Stats().prefetches, PrefetchStats());

  EXPECT_OK(cache_.Forget(user[0].user));
  Serve(first_, user);
  EXPECT_EQ(Route(user), 1);
}

TEST_F(RolloutTest, OneVersionAnswersACallAndAThirdTakesUsersFromBoth) {
  const BusyDevice busy;
  const std::vector<Request> users = NewUsers(4, 20);
  Serve(first_, {users[0], users[1]});
  EXPECT_EQ(Route({users[0], users[2]}), 0);
  EXPECT_EQ(Route({users[3]}), 1);
  EXPECT_EQ(Route({users[1], users[3]}), 1);
  Must(second_.Submit(users[3]).answer.get());
  EXPECT_EQ(Route({users[0]}, 3), 0);
  EXPECT_EQ(Route({users[3]}, 3), 1);
  EXPECT_EQ(Route({users[1]}, 3), 2);
}

TEST_F(RolloutTest, APrefetchGoesWhereItsRequestWillAndWarmsTheNewVersion) {
  const Request user = NewRequest(20);
  Serve(first_, {user});
  Route({NewRequest(1)});
  EXPECT_OK(
      rollout_.Prefetch(std::span(versions_).first(2), user, std::chrono::steady_clock::now()));
  EXPECT_EQ(AwaitPrefetches(first_), PrefetchStats{.ready = 1});
  AwaitWarm(second_, user);
}

TEST(DeviceUseTest, ThereIsCapacityToSpareWhileRequestsWouldTakeUnderHalfOfTheDeviceUncached) {
  for (const double load : {0.45, 0.55}) {
    DeviceUse use;
    Time now = {};
    for (int i = 0; i < 10'000; ++i, now += std::chrono::milliseconds(10))
      use.AddDemand(load * 0.01, now);
    EXPECT_EQ(use.HasCapacityToSpare(now), load < 0.5);
    EXPECT_TRUE(use.HasCapacityToSpare(now + std::chrono::seconds(3)));
  }
}

}  // namespace
}  // namespace reckv::serving
