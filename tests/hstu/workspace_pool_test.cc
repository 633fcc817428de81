#include "hstu/backend/workspace_pool.h"

#include <gtest/gtest.h>

#include <atomic>
#include <vector>

namespace reckv {
namespace {

using std::chrono::milliseconds;

class WorkspacePoolTest : public testing::Test {
 protected:
  struct Counted {
    size_t held_bytes() const { return held; }
    size_t TakeNeededBytes() { return std::exchange(needed, 0); }
    void ReleaseMemory() { total -= std::exchange(held, 0); }

    std::atomic<size_t>& total;
    size_t held = 0;
    size_t needed = 0;
  };
  using Pool = WorkspacePool<Counted>;

  Pool::Lease Use(Pool& pool, size_t bytes) {
    Pool::Lease lease = [&] {
      if (Pool::Lease idle = pool.TakeIdle(); !idle.empty()) return idle;
      return pool.Add(std::make_unique<Counted>(Counted{total_}));
    }();
    lease->needed = bytes;
    if (bytes > lease->held) {
      total_ += bytes - std::exchange(lease->held, bytes);
      ++allocations_;
    }
    return lease;
  }

  // Calls `meanwhile` until the workspaces hold at most `bytes`.
  bool ShrinksTo(size_t bytes, const auto& meanwhile) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
    while (total_ > bytes && std::chrono::steady_clock::now() < deadline) meanwhile();
    return total_ <= bytes;
  }
  static void Rest() { std::this_thread::sleep_for(milliseconds(1)); }

  std::atomic<size_t> total_ = 0;
  int allocations_ = 0;
};

TEST_F(WorkspacePoolTest, AnIdlePoolKeepsOnlyWhatFitsItsBound) {
  Pool pool({.stale_bytes = 100, .min_keep = milliseconds(2)});
  {
    std::vector<Pool::Lease> passes;
    for (const size_t bytes : {1000, 40, 40, 40, 1000}) passes.push_back(Use(pool, bytes));
  }
  EXPECT_TRUE(ShrinksTo(100, Rest));
  EXPECT_EQ(total_, 80);
}

TEST_F(WorkspacePoolTest, SmallPassesDoNotKeepALargeWorkspace) {
  Pool pool({.stale_bytes = 100, .min_keep = milliseconds(2)});
  Use(pool, 1000);
  EXPECT_TRUE(ShrinksTo(10, [&] { Use(pool, 10); }));
}

TEST_F(WorkspacePoolTest, ASteadyLoadAllocatesOnce) {
  Pool pool({.stale_bytes = 100, .min_keep = std::chrono::hours(1)});
  for (int pass = 0; pass < 100; ++pass) Use(pool, pass % 2 == 0 ? 1000 : 10);
  EXPECT_EQ(allocations_, 1);
}

TEST_F(WorkspacePoolTest, APeriodicLoadSoonStopsAllocating) {
  Pool pool({.stale_bytes = 100, .min_keep = milliseconds(1)});
  Use(pool, 1000);
  ASSERT_TRUE(ShrinksTo(0, Rest));
  constexpr milliseconds kGap(50);
  std::this_thread::sleep_for(kGap);

  const auto start = std::chrono::steady_clock::now();
  Use(pool, 1000);
  ASSERT_TRUE(ShrinksTo(0, Rest));
  EXPECT_GE(std::chrono::steady_clock::now() - start, 2 * kGap);
}

}  // namespace
}  // namespace reckv
