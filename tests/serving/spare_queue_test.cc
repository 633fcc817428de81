#include "serving/spare/spare_queue.h"

#include <gtest/gtest.h>

namespace reckv::serving {
namespace {

class SpareQueueTest : public testing::Test {
 protected:
  SpareQueue::Task Add(uint64_t key, bool announced = true, uint64_t bytes = 1) {
    auto task = std::make_shared<SpareTask>(SpareTask{.key = key, .bytes = bytes, .tokens = 64});
    queue_.Add(task, announced, now_);
    return task;
  }
  SpareQueue::Task Next() {
    return queue_.Next(
        0, [](uint64_t) { return false; }, now_);
  }

  SpareQueue queue_{/*devices=*/1, /*max_tasks=*/3};
  Time now_ = {};
};

TEST_F(SpareQueueTest, FreshAnnouncementsGoBeforeWarmingAndBeforeStaleOnes) {
  const auto warming = Add(1, /*announced=*/false);
  const auto stale = Add(2);
  EXPECT_EQ(Next(), stale);
  EXPECT_EQ(queue_.Expire(now_), now_ + SpareQueue::kUrgentFor);
  queue_.Expire(now_ += SpareQueue::kUrgentFor);
  const auto fresh = Add(3);
  for (const auto& task : {fresh, warming, stale}) {
    EXPECT_EQ(Next(), task);
    queue_.Finish(*task, now_);
  }
  EXPECT_EQ(queue_.stats(), PrefetchStats{.ready = 2});
}

TEST_F(SpareQueueTest, ALongerHistoryKeepsThePlaceOfTheOneThatItReplaces) {
  const auto shorter = Add(1);
  Add(2);
  const auto longer = Add(1);
  queue_.Finish(*shorter, now_);
  EXPECT_EQ(Next(), longer);
  queue_.Finish(*longer, now_);
  queue_.Claim(1, 64, 64);
  EXPECT_EQ(queue_.stats(), (PrefetchStats{.pending = 1, .used = 2}));
}

TEST_F(SpareQueueTest, TheLeastUrgentGoAtTheLimits) {
  Add(1);
  queue_.Expire(now_ += SpareQueue::kUrgentFor);
  for (const uint64_t key : {2, 3, 4}) Add(key);
  EXPECT_FALSE(queue_.IsPending(1));
  Add(5, /*announced=*/true, SpareQueue::kMaxBytes - 1);
  EXPECT_EQ(queue_.stats(), (PrefetchStats{.pending = 2, .dropped = 3}));
  EXPECT_TRUE(queue_.IsPending(4));
}

TEST_F(SpareQueueTest, InAFloodWhatHasStartedIsFinishedAndThenTheNewestGoesFirst) {
  for (const bool announced : {false, true}) {
    const auto first = Add(1, announced);
    EXPECT_EQ(Next(), first);
    for (uint64_t key = 2; key <= 9; ++key) Add(key, announced);
    EXPECT_EQ(Next(), first);
    queue_.Finish(*first, now_);
    EXPECT_EQ(Next()->key, announced ? 9 : 2);
    queue_.DropAll();
  }
}

TEST_F(SpareQueueTest, AFloodDoesNotStarveWarming) {
  Add(100, /*announced=*/false);
  uint64_t key = 0;
  for (int turn = 0; turn < 2; ++turn) {
    for (int i = 0; i < 5; ++i) Add(++key);
    EXPECT_TRUE(queue_.IsPending(100));
    queue_.Finish(*Next(), now_);
  }
  EXPECT_FALSE(queue_.IsPending(100));
}

TEST_F(SpareQueueTest, WorkIsWastedIfNoRequestComesOrItsBlocksHaveGone) {
  for (const uint64_t key : {1, 2}) queue_.Finish(*Add(key), now_);
  Add(3);
  queue_.Claim(1, 64, /*cached_tokens=*/8);
  while (!queue_.empty()) now_ = queue_.Expire(now_);
  EXPECT_EQ(queue_.stats(), (PrefetchStats{.wasted = 2, .dropped = 1}));
}

}  // namespace
}  // namespace reckv::serving
