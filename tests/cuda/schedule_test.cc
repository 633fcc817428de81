// The host arithmetic that feeds the kernels.
#include "hstu/backend/cuda/attention/schedule.h"

#include <gtest/gtest.h>

#include <queue>
#include <random>
#include <set>

#include "base/units.h"
#include "hstu/backend/cuda/pass_layout.h"

namespace reckv::cuda {
namespace {

constexpr int kHeads = 4;
constexpr int kH100Blocks = 2 * 132;

// Users with 256 candidates, and the last `fresh` tokens of their histories to compute.
std::vector<RowRun> Batch(int users, int32_t history, int32_t fresh) {
  std::vector<RowRun> runs;
  for (int32_t row = 0; users > 0; --users, row += fresh + 256) {
    if (fresh > 0) runs.push_back({row, fresh, history - fresh, 0, false});
    runs.push_back({row + fresh, 256, history, 0, true});
  }
  return runs;
}

AttentionSchedule Planned(const std::vector<RowRun>& runs, int blocks, int heads = kHeads) {
  AttentionSchedule schedule(heads, blocks, /*window=*/0);
  schedule.Plan(runs, runs.back().first_row + runs.back().rows);
  return schedule;
}

// In the order in which the kernel's blocks take their items.
double FinishingTime(const AttentionSchedule& schedule, int blocks) {
  double latest = 0;
  for (int block = 0; block < blocks; ++block) {
    double time = 0;
    for (int round = 0;; ++round) {
      const size_t tile = ItemOfBlock(round, block, blocks) / kHeads;
      if (tile >= schedule.tiles().size()) break;
      const AttentionTile& taken = schedule.tiles()[tile];
      time += DivCeil(taken.key_end - taken.key_begin, kTileKeys) + kItemOverheadSteps;
    }
    latest = std::max(latest, time);
  }
  return latest;
}

// Over every limit on an item's length, with each item going to the block that is free first.
double BestFinishingTime(const std::vector<RowRun>& runs, int blocks) {
  std::vector<int> whole;
  for (const RowRun& run : runs) {
    for (int row = 0; row < run.rows; row += kTileQueries) {
      const int rows_seen = run.candidates ? 0 : std::min(row + kTileQueries, run.rows);
      whole.insert(whole.end(), kHeads, DivCeil(run.first_position + rows_seen, kTileKeys));
    }
  }
  double best = INFINITY;
  for (int longest = std::ranges::max(whole); longest > 0; --longest) {
    std::vector<int> items;
    for (const int steps : whole) {
      const int splits = DivCeil(steps, longest);
      for (int i = 0; i < splits; ++i) items.push_back((steps + i) / splits);
    }
    std::ranges::sort(items, std::greater());
    std::priority_queue free_at{std::greater<>(), std::vector<double>(blocks)};
    double latest = 0;
    for (const int steps : items) {
      const double end = free_at.top() + steps + kItemOverheadSteps;
      free_at.pop();
      free_at.push(end);
      latest = std::max(latest, end);
    }
    best = std::min(best, latest);
  }
  return best;
}

TEST(AttentionSchedule, FinishesWithinATenthOfTheBestSplit) {
  double worst = 0;
  // At head_dim 256: an H100, an A100, an L40S and an RTX PRO 6000.
  for (const int blocks : {kH100Blocks, 108, 142, 188}) {
    for (int users = 1; users <= 8; ++users) {
      for (const int32_t history : {1000, 2048, 4096}) {
        for (const int32_t fresh : {0, 20, history}) {
          const std::vector<RowRun> runs = Batch(users, history, fresh);
          const double ratio =
              FinishingTime(Planned(runs, blocks), blocks) / BestFinishingTime(runs, blocks);
          EXPECT_LE(ratio, 1.1) << blocks << " blocks, " << users << " x " << fresh << " of "
                                << history;
          worst = std::max(worst, ratio);
        }
      }
    }
  }
  std::printf("at worst %.3f times the best split\n", worst);
}

TEST(AttentionSchedule, AHitsPartialSumsAreNoLargerThanItsKAndV) {
  DeviceModel model;
  model.dims = {DType::kBf16, 1024, kHeads, 256, 1024};
  model.attention = *FusedAttention(model.dims);
  const PassSizes sizes = {
      .partials = static_cast<size_t>(Planned(Batch(1, 2048, 0), kH100Blocks).partials())};
  EXPECT_LE(sizes.PlaceActivations(model, nullptr).bytes, 8 * kMiB);
}

TEST(AttentionSchedule, StaysWithinWhatIsReserved) {
  std::minstd_rand random;
  const auto pick = [&](int most) { return 1 + static_cast<int>(random() % most); };
  for (int i = 0; i < 300; ++i) {
    const int32_t history = pick(1 << pick(16));
    const std::vector<RowRun> runs =
        Batch(pick(8), history, std::min(pick(1 << pick(12)), history));
    const AttentionSchedule schedule = Planned(runs, pick(700), pick(16));
    const int32_t rows = runs.back().first_row + runs.back().rows;
    ASSERT_LE(schedule.partials(), rows + schedule.max_extra_tiles() * kTileQueries) << i;
  }
}

TEST(BucketRows, WasteLittleAndAreFew) {
  std::set<int> buckets;
  for (int rows = 0; rows <= 1 << 15; ++rows) {
    const int bucket = BucketRows(rows);
    ASSERT_GE(bucket, rows);
    ASSERT_LE(bucket - rows, std::max(31, rows / 8));
    buckets.insert(bucket);
  }
  EXPECT_LE(buckets.size(), 80);
  EXPECT_EQ(BucketRows(0), 0);
}

}  // namespace
}  // namespace reckv::cuda
