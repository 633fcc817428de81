// The attention kernels against float64, and the codec's kernels on values that a model seldom
// makes.
#include "device/codec.h"
#include "device/cuda/codec_kernels.h"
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

// The rows are at positions 80 to 150, so the window has left key 10 behind for some, and key 120
// lies ahead of others. One block takes whole ranges of keys, and 20 split them.
TEST_F(Attention, WhatIsNotFiniteReachesOnlyTheRowsThatSeeIt) {
  for (const auto& [dtype, head_dim, fused, blocks] : {std::tuple{DType::kBf16, 32, true, 1},
                                                       {DType::kFp16, 64, true, 20},
                                                       {DType::kFp32, 5, false, 2}}) {
    const AttentionCase plain(Heads(dtype, 2, head_dim), 24, 150, 70, 9);
    const AttentionCase windowed = AttentionCase(plain).AddBiases(/*window_tokens=*/100);
    for (const auto& [part, poison] :
         {std::pair{kPartV, NAN}, {kPartV, -INFINITY}, {kPartK, INFINITY}}) {
      SCOPED_TRACE(testing::Message() << "d " << head_dim << ", " << poison << " in part " << part);
      EXPECT_TRUE(SpoilsOnlyDependents(plain, fused, blocks, 120, part, poison));
      EXPECT_TRUE(SpoilsOnlyDependents(windowed, fused, blocks, 10, part, poison));
    }
  }
}

TEST_F(Attention, Fp16TakesWeightsBeyondItsRange) {
  AttentionCase c = WithHugeWeights({Heads(DType::kFp16, 2, 32), 24, 150, 70, 9});
  EXPECT_TRUE(MatchesFloat64(c, true, 20));
  EXPECT_TRUE(SpoilsOnlyDependents(c, true, 1, 120, kPartV, NAN));
  EXPECT_TRUE(MatchesFloat64(c.AddBiases(/*window_tokens=*/100), true, 1));
}

using GpuCodec = TargetTest;

TEST_F(GpuCodec, KeepsWhatIsNotFiniteInItsRowAndMakesNone) {
  // Each row is ones, but for one of these.
  constexpr float kOddOnes[] = {NAN, 2, INFINITY, -INFINITY, kLargestFp16, -kLargestFp16, NAN};
  constexpr int kRows = std::size(kOddOnes);
  constexpr int kWidth = 40;
  constexpr EncodedLayer kLayer = {OffloadCodec::kInt8, kRows, kWidth};
  const auto odd_place = [](int row) { return row * kWidth + row * 6; };
  std::vector<uint16_t> page(size_t{kRows} * kWidth, FloatToFp16(1));
  for (int row = 0; row < kRows; ++row) page[odd_place(row)] = FloatToFp16(kOddOnes[row]);

  const OwnedStream stream = Must(MakeStream(0));
  const auto bytes = std::as_bytes(std::span(page));
  const DeviceMemory piece = Must(CopyToDevice(0, bytes, stream.get()));
  const DeviceMemory stage = Must(AllocateDevice(0, kLayer.bytes()));
  const CodecArgs args = {stage.get(),         kLayer.bytes(),    kRows,        kWidth,
                          kLayer.code_bytes(), kLayer.max_code(), {piece.get()}};
  for (const bool encode : {true, false})
    ASSERT_EQ(LaunchCodec(args, 1, DType::kFp16, encode, stream.get()), cudaSuccess);
  ASSERT_EQ(
      cudaMemcpyAsync(page.data(), piece.get(), bytes.size(), cudaMemcpyDeviceToHost, stream.get()),
      cudaSuccess);
  ASSERT_EQ(cudaStreamSynchronize(stream.get()), cudaSuccess);

  for (int row = 0; row < kRows; ++row) {
    const float value = Fp16ToFloat(page[odd_place(row)]);
    const float was = kOddOnes[row];
    EXPECT_TRUE(std::isfinite(was) ? std::abs(value / was - 1) < 0.01 : std::isnan(value))
        << was << " came back as " << value;
  }
}

}  // namespace
}  // namespace reckv::cuda
