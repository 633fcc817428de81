// The ranker over lower tiers that store layer inputs.
#include <gmock/gmock.h>

#include <fstream>

#include "reckv/log.h"
#include "reckv/ssd_folder.h"
#include "runtime/index/block_geometry.h"
#include "tests/hstu/model_test.h"

namespace reckv {
namespace {

using testing::HasSubstr;

class InputsCodecTest : public ModelTest, public testing::WithParamInterface<CpuMath> {
 protected:
  InputsCodecTest() {
    Options options = CpuOptions(3);
    options.cpu_math = GetParam();
    model_ = Must(MakeModel(weights_, options, 100 * PassBudget(TestConfig()).Bytes(1, 0)));
    options.threads = 1;
    twin_ = MakeModel(1, options);
  }

  KvCache OpenInputs(Options options, OffloadCodec codec = OffloadCodec::kInputs) const {
    options.offload_codec = codec;
    KvCache cache = Open(options);
    EXPECT_EQ(cache.offload_codec(), codec);
    return cache;
  }
};

TEST_P(InputsCodecTest, ThrashingTiersNeverChangeALogit) {
  for (const int page_size : {3, 16}) {
    const TempFolder folder;
    Options options = TightOptions(page_size);
    options.ssd_cache_dir = folder.path();
    KvCache cache = OpenInputs(options);
    const TokenCounts tokens = Churn(cache, page_size, 100);
    EXPECT_GT(std::min({tokens.gpu, tokens.cpu, tokens.ssd}), 0U);
  }
}

TEST_P(InputsCodecTest, ThreadsAndThePlannerNeverChangeALogit) {
  Options options = TightOptions(kPageSize);
  options.restore = Restore::kAuto;
  options.ssd_read_mb_per_s = 20;
  KvCache cache = OpenInputs(options);
  ChurnInThreads(cache, /*count=*/3, /*rounds=*/30);
  EXPECT_GT(cache.Stats().tokens.gpu, 0U);
}

TEST_P(InputsCodecTest, RestoredRecomputedAndResidentBlocksLieSideBySide) {
  Options options = SsdOptions();
  options.share_prefixes = true;
  KvCache cache = OpenInputs(options);
  Request request = NewRequest(0);
  for (int turn = 0; turn < 8; ++turn) {
    request.user = turn % 4;
    AppendEvents(weights_, kPageSize / 2, random_, request);
    Score({request}, cache);
  }
  ASSERT_OK(cache.Flush());
  ASSERT_OK(cache.Forget(0));
  for (const UserId user : {1, 2}) ASSERT_OK(cache.Evict(Tier::kGpu, user));
  ASSERT_OK(cache.Evict(Tier::kCpu, 2));
  EXPECT_EQ(Score({request}, cache),
            (TokenCounts{.gpu = 16, .cpu = 16, .ssd = 16, .computed = 17}));
  EXPECT_EQ(Score({request}, cache), (TokenCounts{.gpu = 64, .computed = 1}));
}

// By then the other blocks' earlier layers hold K and V, and must not be projected again.
TEST_P(InputsCodecTest, ADamagedLastLayerCostsAReplan) {
  Options options = SsdOptions();
  options.offload_codec = OffloadCodec::kInputs;
  options.page_size = 4096;  // Then each layer is a read of its own.
  options.gpu_cache_gb = options.cpu_cache_gb = options.ssd_cache_gb = 0.02;
  ModelConfig config = SmallModelConfig(DType::kBf16, 16, 1, 16);
  config.num_layers = 3;
  options.cpu_math = GetParam();
  const Model model = MakeModel(1, options, config);
  KvCache cache = Must(KvCache::Open(options, model.kv_layout()));
  const Request request = RandomRequest(WeightsOf(model), 4096, 2, random_);
  const std::vector<float> cold = Must(model.forward_with_kvcache({&request, 1}, cache))[0].logits;
  PushToSsd(cache);
  const ImageLayout image = GeometryOf(Must(ShapeOf(options, model.kv_layout()))).image;
  std::fstream(folder_.path() / kDataFileName, std::ios::in | std::ios::out)
      .seekp(static_cast<std::streamoff>(kFileHeaderBytes + image.LayerOffset(1) + 8192))
      .write("damaged!", 8);
  const Answer answer = Must(model.forward_with_kvcache({&request, 1}, cache))[0];
  EXPECT_EQ(answer.tokens, (TokenCounts{.ssd = 4096, .computed = 4096}));
  EXPECT_TRUE(LogitsIdentical(answer.logits, cold));
}

TEST_P(InputsCodecTest, ABatchWithTooMuchToRestoreIsSplitAndItsLaterPartsHitTheGpuTier) {
  KvCache cache = OpenInputs(CpuOptions());
  std::vector<Request> batch(4, NewRequest(32));
  Score({batch[0]}, cache);
  ASSERT_OK(cache.Evict(Tier::kGpu));
  for (Request& request : batch) AppendEvents(weights_, 1, random_, request);
  EXPECT_EQ(Score(batch, cache), (TokenCounts{.gpu = 192, .cpu = 64, .computed = 12}));
}

TEST_P(InputsCodecTest, RoundedInputsAreCloseAndSmaller) {
  const Request request = NewRequest(64);
  const std::vector<float> exact = Must(twin_.forward_nokvcache({&request, 1}))[0].logits;
  for (const auto& [codec, row_bytes, tolerance] :
       {std::tuple{OffloadCodec::kInputsInt8, 28U, 0.03}, {OffloadCodec::kInputsInt4, 16U, 0.3}}) {
    KvCache cache = OpenInputs(CpuOptions(), codec);
    Score({request}, cache);
    ASSERT_OK(cache.Evict(Tier::kGpu));
    const Answer answer = Must(model_.forward_with_kvcache({&request, 1}, cache))[0];
    EXPECT_EQ(cache.Stats().bytes_loaded, 128 * 2 * row_bytes);
    EXPECT_TRUE(LogitsNear(answer.logits, exact, tolerance));
    EXPECT_FALSE(LogitsIdentical(answer.logits, exact));
  }
}

TEST_P(InputsCodecTest, AFolderNamesItsFormAndServesNoOther) {
  const bool int16 = GetParam() == CpuMath::kInt16;
  Options options = SsdOptions();
  options.offload_codec = OffloadCodec::kInputs;
  options.cpu_math = int16 ? CpuMath::kFp32 : CpuMath::kInt16;
  const Model other = MakeModel(1, options);
  {
    KvCache cache = Open(options);
    const Request request = NewRequest(4);
    EXPECT_TRUE(Fails(other.forward_with_kvcache({&request, 1}, cache), kInvalid, "cpu_math"));
  }
  EXPECT_THAT(Must(InspectSsdFolder(folder_.path(), false)).geometry,
              HasSubstr(std::string("offload_codec=inputs input_width=24 input_type=") +
                        (int16 ? "int16" : "fp32")));
  EXPECT_TRUE(Fails(KvCache::Open(options, other.kv_layout()), kInvalid, "input_type"));
}

INSTANTIATE_TEST_SUITE_P(Maths, InputsCodecTest, testing::Values(CpuMath::kFp32, CpuMath::kInt16));

TEST(InputsFallbackTest, AModelWhoseInputsAreNoSmallerStoresKAndVAndSaysSo) {
  ModelConfig one_layer = TestConfig();
  one_layer.num_layers = 1;
  for (const auto& [config, words] :
       {std::pair{SmallModelConfig(DType::kBf16, 32, 1, 16), "no smaller"},
        {one_layer, "one layer"}}) {
    Options options = CpuOptions();
    options.offload_codec = OffloadCodec::kInputs;
    const Model model = MakeModel(1, options, config);
    std::string log;
    SetLogSink([&](LogLevel, std::string_view line) { log += line; });
    KvCache cache = Must(KvCache::Open(options, model.kv_layout()));
    SetLogSink(nullptr);
    EXPECT_THAT(log, HasSubstr(words));
    EXPECT_EQ(cache.Stats().offload_codec, "none");
    std::mt19937_64 random(1);
    const Request request = RandomRequest(WeightsOf(model), 20, 2, random);
    const Answer cold = Must(model.forward_with_kvcache({&request, 1}, cache))[0];
    ASSERT_OK(cache.Evict(Tier::kGpu));
    const Answer warm = Must(model.forward_with_kvcache({&request, 1}, cache))[0];
    EXPECT_EQ(warm.tokens.cpu, 40U);
    EXPECT_TRUE(LogitsIdentical(warm.logits, cold.logits));
  }
}

}  // namespace
}  // namespace reckv
