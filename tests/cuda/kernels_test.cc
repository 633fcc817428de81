// The attention kernels against float64, and the host arithmetic that feeds them.
#include <cmath>
#include <set>

#include "base/float16.h"
#include "hstu/cuda/attention_check.h"
#include "hstu/cuda/attention_schedule.h"
#include "hstu/cuda/pass_layout.h"
#include "tests/cuda/targets.h"

namespace reckv::cuda {
namespace {

std::vector<double> ReferenceAttention(const AttentionCase& c) {
  const size_t width = c.dims.width;
  const auto slot = [&](const std::vector<std::byte>& slots, size_t index) {
    std::vector<double> values(width);
    for (size_t i = 0; i < width; ++i) {
      values[i] = LoadElement(c.dims.dtype, slots.data(), index * width + i);
    }
    return values;
  };
  std::vector<std::vector<double>> keys;
  std::vector<std::vector<double>> values;
  for (int position = 0; position < c.runs.back().first_position; ++position) {
    const size_t page = c.page_table[position / c.page_size];
    keys.push_back(slot(c.pages, 2 * page * c.page_size + position % c.page_size));
    values.push_back(slot(c.pages, (2 * page + 1) * c.page_size + position % c.page_size));
  }
  std::vector<double> sums(c.rows * width);
  for (int row = 0; row < c.rows; ++row) {
    const std::vector<double> q = slot(c.uvqk, row * kParts + kPartQ);
    const size_t visible = std::min<size_t>(keys.size(), c.runs[0].first_position + row + 1);
    for (size_t key = 0; key < visible; ++key) {
      for (size_t head = 0; head < width; head += c.dims.head_dim) {
        double score = 0;
        for (size_t i = head; i < head + c.dims.head_dim; ++i) score += q[i] * keys[key][i];
        score /= std::sqrt(c.dims.head_dim);
        const double weight = score / (1 + std::exp(-score));
        for (size_t i = head; i < head + c.dims.head_dim; ++i) {
          sums[row * width + i] += weight * values[key][i];
        }
      }
    }
  }
  return sums;
}

class Attention : public TargetTest {
 protected:
  static void Check(const AttentionCase& c, bool fused, int multiprocessors) {
    const OwnedStream stream = Must(MakeStream(0));
    const std::vector<float> sums = Must(c.Run(fused, multiprocessors, 0, stream.get()));
    const std::vector<double> expected = ReferenceAttention(c);
    // The fused kernel rounds each weight, which is under 1, and those errors add like a random
    // walk.
    const double rounding = c.dims.dtype == DType::kBf16 ? 0x1p-9 : 0x1p-12;
    const double tolerance = fused ? rounding * std::sqrt(c.runs.back().first_position) : 1e-4;
    for (size_t i = 0; i < sums.size(); ++i) {
      ASSERT_NEAR(sums[i], expected[i], tolerance)
          << "row " << i / c.dims.width << ", column " << i % c.dims.width;
    }
  }

  static Dimensions Heads(DType dtype, int heads, int head_dim) {
    return {dtype, 0, heads, head_dim, heads * head_dim};
  }
};

TEST_F(Attention, FusedMatchesFloat64ForEveryHeadDimAndType) {
  for (const DType dtype : {DType::kBf16, DType::kFp16}) {
    for (const int head_dim : {32, 64, 128, 256}) {
      SCOPED_TRACE(testing::Message() << "dtype " << static_cast<int>(dtype) << ", d " << head_dim);
      Check({Heads(dtype, 2, head_dim), 32, 150, 70, 9}, true, 2);
    }
  }
}

TEST_F(Attention, BothKernelsHandleTheEdgesOfPagesTilesAndSplits) {
  struct Edge {
    int page_size, history, fresh, candidates, multiprocessors;
  };
  for (const Edge& e :
       {Edge{1, 1, 1, 1, 1}, Edge{32, 64, 64, 64, 1}, Edge{7, 65, 65, 65, 132},
        Edge{256, 63, 1, 17, 132}, Edge{48, 321, 0, 16, 2}, Edge{64, 200, 137, 0, 4}}) {
    SCOPED_TRACE(testing::Message() << "history " << e.history);
    const AttentionCase c(Heads(DType::kFp16, 1, 32), e.page_size, e.history, e.fresh,
                          e.candidates);
    Check(c, true, e.multiprocessors);
    Check(c, false, e.multiprocessors);
  }
}

TEST_F(Attention, SimpleMatchesFloat64ForOtherShapes) {
  Check({Heads(DType::kFp32, 3, 5), 32, 100, 40, 3}, false, 6);
  Check({Heads(DType::kBf16, 2, 72), 16, 70, 6, 3}, false, 1);
}

int BusyBlocks(const AttentionSchedule& schedule, int heads) {
  return heads * std::count_if(schedule.tiles.begin(), schedule.tiles.end(),
                               [](const AttentionTile& tile) { return tile.rows > 0; });
}

TEST(AttentionSchedule, FewCandidatesOverALongHistoryFillAnH100InOneWave) {
  AttentionSchedule schedule;
  schedule.Plan({{{0, 256, 2048, 0, true}}}, 256, 4, 132);
  EXPECT_GE(BusyBlocks(schedule, 4), 132);
  EXPECT_LE(BusyBlocks(schedule, 4), 2 * 132);
}

TEST(AttentionSchedule, PartialSumsStayLinearInTheRows) {
  for (const int rows : {64, 2048, 20480, 200'000}) {
    AttentionSchedule schedule;
    schedule.Plan({{{0, rows, 0, 0, false}}}, rows, 4, 132);
    EXPECT_LE(schedule.partials, rows + 2 * 132 / 4 * kTileQueries) << rows << " rows";
  }
}

TEST(BucketRows, WasteLittleAndAreFew) {
  std::set<int> buckets;
  for (int rows = 0; rows <= 1 << 15; ++rows) {
    const int bucket = BucketRows(rows);
    ASSERT_GE(bucket, rows);
    ASSERT_LE(bucket - rows, std::max(15, rows / 8));
    buckets.insert(bucket);
  }
  EXPECT_LE(buckets.size(), 80);
  EXPECT_EQ(BucketRows(0), 0);
}

}  // namespace
}  // namespace reckv::cuda
