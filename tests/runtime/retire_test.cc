// KvCache::Retire.
#include "tests/runtime/versions_test.h"

namespace reckv {
namespace {

using RetireTest = VersionsTest;

TEST_F(RetireTest, ARetiredVersionGoesFirstFromEveryTier) {
  Size(32, 32, 32);
  KvCache old = Share("old");
  for (const UserId user : {1, 2}) Place(Of(user), Tier::kGpu);
  for (const UserId user : {3, 4, 3, 4}) ServeOn(old, user);
  Must(cache().Flush());
  old.Retire();
  EXPECT_THAT(Must(old.Peek({3, Of(3).tokens})),
              testing::Each(testing::Field(&BlockPresence::on_gpu, true)));
  for (const UserId user : {5, 6}) Place(Of(user), Tier::kGpu);
  EXPECT_EQ(OnGpu(1) + OnGpu(2), 16);
  Must(cache().Evict(Tier::kGpu));
  EXPECT_EQ(Serve(Of(1)).cpu, 256);
  Must(cache().Evict(Tier::kCpu));
  EXPECT_EQ(Serve(Of(2)).ssd, 256);
}

TEST_F(RetireTest, AStepOrAShareUndoesRetire) {
  options.eviction = Eviction::kLru;
  Size(24, 0, 0);
  KvCache old = Share("old");
  for (const bool by_step : {true, false}) {
    Must(cache().Evict(Tier::kGpu));
    Serve(Of(1));
    for (const UserId user : {2, 3}) ServeOn(old, user);
    old.Retire();
    if (by_step) {
      EXPECT_EQ(ServeOn(old, 3).gpu, 256);
    } else {
      Share("old");
    }
    Serve(Of(4));
    EXPECT_EQ(ServeOn(old, 2).gpu, 256);
  }
}

TEST_F(RetireTest, RetireReachesBlocksFromBeforeARestart) {
  Size(8, 8, 16);
  Place(Of(1), Tier::kSsd);
  {
    KvCache old = Share("old");
    ServeOn(old, 2);
    Must(old.Flush());
  }
  Close();
  Share("old").Retire();
  Place(Of(3), Tier::kSsd);
  EXPECT_EQ(Serve(Of(1)).ssd, 256);
}

}  // namespace
}  // namespace reckv
