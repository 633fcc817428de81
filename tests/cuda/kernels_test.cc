// The attention kernels against float64, and the codec's kernels on values that a model seldom
// makes.
#include "device/codec.h"
#include "device/cuda/codec_kernels.h"
#include "tests/cuda/attention_reference.h"
#include "tests/cuda/targets.h"

namespace reckv::cuda {
namespace {

using Attention = TargetTest;

void CheckBothKernels(const AttentionCase& c, int blocks) {
  for (const bool fused : {true, false}) EXPECT_TRUE(MatchesFloat64(c, fused, blocks));
}

TEST_F(Attention, FusedMatchesFloat64ForEveryTypeAndHeadsOfUpTo256) {
  for (const DType dtype : {DType::kBf16, DType::kFp16, DType::kFp32}) {
    for (const int head_dim : {25, 32, 50, 64, 96, 256}) {
      SCOPED_TRACE(testing::Message() << "dtype " << static_cast<int>(dtype) << ", d " << head_dim);
      AttentionCase c(Heads(dtype, 2, head_dim), 32, 150, 70, 9);
      EXPECT_TRUE(MatchesFloat64(c, true, 4));
      EXPECT_TRUE(MatchesFloat64(c.AddBiases(/*window_tokens=*/100), true, 3));
    }
  }
}

TEST_F(Attention, BothKernelsHandleTheEdgesOfPagesTilesSplitsAndWindows) {
  struct Edge {
    int page_size, history, fresh, candidates, blocks, window = 0;
  };
  for (const Edge& e :
       {Edge{1, 1, 1, 1, 1}, Edge{32, 64, 64, 64, 1}, Edge{7, 65, 65, 65, 132},
        Edge{256, 63, 1, 17, 132}, Edge{48, 449, 0, 16, 1}, Edge{64, 200, 137, 0, 4},
        Edge{16, 260, 130, 129, 2, 1}, Edge{16, 260, 20, 20, 2, 70}}) {
    SCOPED_TRACE(testing::Message() << "history " << e.history << ", window " << e.window);
    AttentionCase c(Heads(DType::kFp16, 1, 64), e.page_size, e.history, e.fresh, e.candidates);
    c.window = e.window;
    CheckBothKernels(c, e.blocks);
  }
}

TEST_F(Attention, OtherShapesMatchFloat64) {
  CheckBothKernels({Heads(DType::kFp32, 3, 5), 32, 100, 40, 3}, 6);
  EXPECT_TRUE(MatchesFloat64({Heads(DType::kFp16, 1, 260), 32, 40, 4, 3}, false, 2));
  CheckBothKernels(AttentionCase(Heads(DType::kBf16, 2, 72), 16, 70, 6, 3).AddBiases(30), 1);
}

TEST_F(Attention, Fp32KeepsItsPrecisionOverALongHistory) {
  EXPECT_TRUE(MatchesFloat64({Heads(DType::kFp32, 1, 8), 32, 8192, 0, 4}, true, 1));
}

// Bounds that tie, that crowd a cell, and that only a wrong clock reaches, with times on each side.
TEST_F(Attention, EveryTimeFindsItsBucket) {
  AttentionCase c(Heads(DType::kFp32, 2, 8), 16, 64, 30, 2);
  c.AddBiases(/*window_tokens=*/0);
  c.bucket_bounds = {0,       1,       4,         4,         60,        100'000,
                     100'001, 1 << 30, INT32_MAX, 1LL << 31, 1LL << 32, 1LL << 36};
  c.by_bucket.resize(2 * (c.bucket_bounds.size() + 1));
  for (size_t i = 0; i < c.by_bucket.size(); ++i) c.by_bucket[i] = i * 7 % 26 / 26.0F;
  for (int key = 0; key < 64; ++key)
    c.key_times[key] = (key < 36 ? 1 : -1) * (c.bucket_bounds[key / 3 % 12] + key % 3 - 1);
  for (RowSource& source : c.sources) source.query_time = 0;
  CheckBothKernels(c, 2);
}

// The rows are at positions 80 to 150, so the window has left key 10 behind for some, and key 120
// lies ahead of others. One block takes whole ranges of keys, and 20 split them.
TEST_F(Attention, WhatIsNotFiniteReachesOnlyTheRowsThatSeeIt) {
  for (const auto& [dtype, head_dim, blocks] :
       {std::tuple{DType::kBf16, 40, 1}, {DType::kFp16, 64, 20}, {DType::kFp32, 5, 2}}) {
    const AttentionCase plain(Heads(dtype, 2, head_dim), 24, 150, 70, 9);
    const AttentionCase windowed = AttentionCase(plain).AddBiases(/*window_tokens=*/100);
    for (const auto& [part, poison] :
         {std::pair{kPartV, NAN}, {kPartV, -INFINITY}, {kPartK, INFINITY}}) {
      SCOPED_TRACE(testing::Message() << "d " << head_dim << ", " << poison << " in part " << part);
      for (const bool fused : {true, false}) {
        EXPECT_TRUE(SpoilsOnlyDependents(plain, fused, blocks, 120, part, poison));
        EXPECT_TRUE(SpoilsOnlyDependents(windowed, fused, blocks, 10, part, poison));
      }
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
