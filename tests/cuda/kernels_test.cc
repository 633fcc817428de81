// The attention kernels against float64.
#include "tests/cuda/attention_reference.h"
#include "tests/cuda/targets.h"

namespace reckv::cuda {
namespace {

using Attention = TargetTest;

TEST_F(Attention, FusedMatchesFloat64ForEveryHeadDimAndType) {
  for (const DType dtype : {DType::kBf16, DType::kFp16}) {
    for (const int head_dim : {32, 64, 128, 256}) {
      SCOPED_TRACE(testing::Message() << "dtype " << static_cast<int>(dtype) << ", d " << head_dim);
      AttentionCase c(Heads(dtype, 2, head_dim), 32, 150, 70, 9);
      EXPECT_TRUE(MatchesFloat64(c, true, 4));
      EXPECT_TRUE(MatchesFloat64(c.AddBiases(/*window_tokens=*/100), true, 3));
    }
  }
}

TEST_F(Attention, BothKernelsHandleTheEdgesOfPagesTilesAndSplits) {
  struct Edge {
    int page_size, history, fresh, candidates, blocks;
  };
  for (const Edge& e :
       {Edge{1, 1, 1, 1, 1}, Edge{32, 64, 64, 64, 1}, Edge{7, 65, 65, 65, 132},
        Edge{256, 63, 1, 17, 132}, Edge{48, 321, 0, 16, 2}, Edge{64, 200, 137, 0, 4}}) {
    SCOPED_TRACE(testing::Message() << "history " << e.history);
    const AttentionCase c(Heads(DType::kFp16, 1, 32), e.page_size, e.history, e.fresh,
                          e.candidates);
    EXPECT_TRUE(MatchesFloat64(c, true, e.blocks));
    EXPECT_TRUE(MatchesFloat64(c, false, e.blocks));
  }
}

TEST_F(Attention, SimpleMatchesFloat64ForOtherShapes) {
  EXPECT_TRUE(MatchesFloat64({Heads(DType::kFp32, 3, 5), 32, 100, 40, 3}, false, 6));
  AttentionCase odd(Heads(DType::kBf16, 2, 72), 16, 70, 6, 3);
  EXPECT_TRUE(MatchesFloat64(odd.AddBiases(/*window_tokens=*/30), false, 1));
}

}  // namespace
}  // namespace reckv::cuda
