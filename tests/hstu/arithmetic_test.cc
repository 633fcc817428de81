// Models with outlier channels: int16 balances them or gives way, and their blocks stay apart.
#include "hstu/run/arithmetic.h"

#include <gtest/gtest.h>

#include "hstu/backend/cpu/backend.h"
#include "hstu/backend/cpu/processor.h"
#include "tests/hstu/model_test.h"
#include "tests/support/bare_forward.h"

namespace reckv {
namespace {

constexpr int kU = 0, kV = 1, kQ = 2, kK = 3;  // The quarters of uvqk.

constexpr int kOutlierHidden = 48;
constexpr int kOutlierHeadDim = 32;
constexpr int kOutlierWidth = 2 * kOutlierHeadDim;
constexpr float kLarge = 1000;

// RandomWeights owns its tensors, which are fp32 here.
float& Element(const Tensor& tensor, int64_t row, int64_t column) {
  return reinterpret_cast<float*>(const_cast<std::byte*>(tensor.row(row)))[column];
}

void ScaleColumn(const Tensor& tensor, int64_t column, float factor) {
  for (int64_t row = 0; row < tensor.rows; ++row) Element(tensor, row, column) *= factor;
}

void ScaleChannel(const LayerWeights& layer, int part, int channel, float factor) {
  const int output = part * kOutlierWidth + channel;
  for (int k = 0; k < kOutlierHidden; ++k) Element(layer.uvqk.weight, output, k) *= factor;
  ScaleColumn(layer.uvqk.bias, output, factor);
}

void LargeBiases(const LayerWeights& layer) {
  for (int head = 0; head < kOutlierWidth; head += kOutlierHeadDim) {
    Element(layer.uvqk.bias, 0, kK * kOutlierWidth + head + 3) = kLarge;
    ScaleChannel(layer, kQ, head + 3, 1 / kLarge);
    Element(layer.uvqk.bias, 0, kQ * kOutlierWidth + head + 9) = kLarge;
    ScaleChannel(layer, kK, head + 9, 1 / kLarge);
  }
}

void LargeWeights(const LayerWeights& layer) {
  ScaleChannel(layer, kK, 35, kLarge);
  ScaleChannel(layer, kQ, 35, 1 / kLarge);
  ScaleChannel(layer, kQ, 63, kLarge);
  ScaleChannel(layer, kK, 63, 1 / kLarge);
}

// Two large channels that cancel in the output norm's mean, and gains that bring the others back.
void LargeValues(const LayerWeights& layer) {
  for (int k = 0; k < kOutlierWidth; ++k) ScaleColumn(layer.output_norm.weight, k, kLarge / 8);
  for (const int channel : {5, 40}) {
    ScaleChannel(layer, kV, channel, 0);
    Element(layer.uvqk.bias, 0, kV * kOutlierWidth + channel) = channel == 5 ? kLarge : -kLarge;
    ScaleColumn(layer.output_norm.weight, channel, 1 / kLarge);
  }
}

void LargeGates(const LayerWeights& layer) {
  ScaleChannel(layer, kU, 7, kLarge * kLarge);
  for (int64_t k = 7; k < layer.proj.columns; k += kOutlierWidth)
    ScaleColumn(layer.proj, k, k == kOutlierWidth + 7 ? 1 : 1 / (kLarge * kLarge));
}

// The linear's bias takes away what the norm's adds. No scaling of channels helps with that.
void CancelledShift(const LayerWeights& layer) {
  constexpr float kShift = 10 * kLarge;
  for (const int k : {2, 11, 30}) {
    Element(layer.input_norm.bias, 0, k) += kShift;
    for (int output = 0; output < 4 * kOutlierWidth; ++output)
      Element(layer.uvqk.bias, 0, output) -= kShift * Element(layer.uvqk.weight, output, k);
  }
}

struct Outliers {
  const char* name;
  void (*change)(const LayerWeights&);
  LayerForm form = {};

  friend std::ostream& operator<<(std::ostream& out, const Outliers& one) {
    return out << one.name;
  }
};

// Only `layer` has the outliers.
Weights WeightsWith(const Outliers& outliers, int layer, ModelKind kind = ModelKind::kRanking) {
  ModelConfig config = SmallModelConfig(DType::kFp32, kOutlierHidden, 2, kOutlierHeadDim);
  config.format = 2;
  config.kind = kind;
  config.form = outliers.form;
  if (kind != ModelKind::kRanking) config.head_sizes.clear();
  if (kind == ModelKind::kStack) config.action_table.reset();
  Weights weights = Must(RandomWeights(config, 1));
  weights.config.dtype = DType::kBf16;
  outliers.change(weights.layers[layer]);
  return weights;
}

Options WithMath(CpuMath math, int threads = 2) {
  Options options = CpuOptions(threads);
  options.cpu_math = math;
  return options;
}

Arithmetic ArithmeticOf(const Weights& weights, CpuMath math, bool on_cpu = true) {
  return Must(ChooseArithmetic(weights, WithMath(math), on_cpu));
}

std::vector<float> LogitsIn(const cpu::Kernels& kernels, const Weights& weights,
                            const Request& request) {
  Answer answer;
  const auto backend = Must(cpu::CpuBackend::Create(weights, 2, kernels));
  EXPECT_OK(ForwardUncached(weights, *backend, {&request, 1}, {&answer, 1}));
  return answer.logits;
}

class BalancedTest : public testing::TestWithParam<Outliers> {};

TEST_P(BalancedTest, Int16StaysCloseToFp32OnEveryTarget) {
  std::mt19937_64 random(1);
  for (const int layer : {0, 1}) {
    const Weights weights = WeightsWith(GetParam(), layer);
    const Request request = RandomRequest(weights, 40, 16, random);
    for (const cpu::Kernels* kernels : cpu::SupportedKernels(CpuMath::kInt16)) {
      EXPECT_TRUE(LogitsNear(LogitsIn(*kernels, weights, request),
                             LogitsIn(InFp32(*kernels), weights, request), 0.01))
          << kernels->target << ", layer " << layer;
    }
  }
}

// Release 683492f did not balance these.
TEST_P(BalancedTest, EveryArithmeticSharesBlocksButNotTheOldOnes) {
  for (const ModelKind kind : {ModelKind::kRanking, ModelKind::kRetrieval, ModelKind::kStack}) {
    const Weights weights = WeightsWith(GetParam(), 0, kind);
    const Arithmetic chosen = ArithmeticOf(weights, CpuMath::kAuto);
    EXPECT_EQ(chosen.cpu_math, cpu::ChooseMath(CpuMath::kAuto, DType::kBf16));
    EXPECT_FALSE(chosen.former_blocks_sound);
    EXPECT_EQ(ArithmeticOf(weights, CpuMath::kInt16).version, chosen.version);
    EXPECT_EQ(ArithmeticOf(weights, CpuMath::kAuto, /*on_cpu=*/false).version, chosen.version);
  }
}

TEST_P(BalancedTest, TheCacheChangesNoBit) {
  std::mt19937_64 random(2);
  const Weights weights = WeightsWith(GetParam(), 0);
  Options options = WithMath(CpuMath::kInt16);
  options.offload_codec = OffloadCodec::kInputs;
  const Model model = Must(MakeModel(weights, options));
  KvCache cache = Must(KvCache::Open(options, model.kv_layout()));
  Request request = RandomRequest(weights, 20, 3, random);
  ASSERT_OK(model.forward_with_kvcache({&request, 1}, cache));
  ASSERT_OK(cache.Flush());
  ASSERT_OK(cache.Evict(Tier::kGpu));
  AppendEvents(weights, 5, random, request);
  const Answer hit = Must(model.forward_with_kvcache({&request, 1}, cache))[0];
  EXPECT_EQ(hit.tokens.cpu, 40U);
  EXPECT_TRUE(LogitsIdentical(hit.logits, Must(model.forward_nokvcache({&request, 1}))[0].logits));
}

INSTANTIATE_TEST_SUITE_P(
    Kinds, BalancedTest,
    testing::Values(Outliers{"QkBiases", LargeBiases}, Outliers{"QkWeights", LargeWeights},
                    Outliers{"Values", LargeValues, {.silu_only_on_u = true}},
                    Outliers{"Gates", LargeGates},
                    Outliers{"ConcatenatedGates", LargeGates, {.concat_output = true}}),
    testing::PrintToStringParamName());

TEST(ArithmeticTest, AnOrdinaryModelKeepsInt16AndItsKeys) {
  for (const ModelKind kind : {ModelKind::kRanking, ModelKind::kRetrieval, ModelKind::kStack}) {
    const Weights weights = WeightsWith({"None", [](const LayerWeights&) {}}, 0, kind);
    for (const CpuMath math : {CpuMath::kAuto, CpuMath::kFp32, CpuMath::kInt16}) {
      const Arithmetic chosen = ArithmeticOf(weights, math);
      EXPECT_EQ(chosen.cpu_math, cpu::ChooseMath(math, DType::kBf16));
      EXPECT_EQ(chosen.version, 0U);
      EXPECT_TRUE(chosen.former_blocks_sound && chosen.former_int16_inputs_fit);
    }
  }
}

TEST(ArithmeticTest, AutoFallsBackToFp32WhereBalancingCannotHelp) {
  for (const ModelKind kind : {ModelKind::kRanking, ModelKind::kRetrieval, ModelKind::kStack}) {
    for (const int layer : {0, 1}) {
      const Weights weights = WeightsWith({"Shift", CancelledShift}, layer, kind);
      const Arithmetic chosen = ArithmeticOf(weights, CpuMath::kAuto);
      EXPECT_EQ(chosen.cpu_math, CpuMath::kFp32);
      EXPECT_FALSE(chosen.former_blocks_sound);
      EXPECT_EQ(ArithmeticOf(weights, CpuMath::kAuto, /*on_cpu=*/false).version, chosen.version);
    }
  }
}

// Its K and V are sound, so another model of its trunk runs in int16.
TEST(ArithmeticTest, AModelWhoseLastLayerNeedsFp32SharesNoBlockWithInt16) {
  const Weights weights = WeightsWith({"None", [](const LayerWeights&) {}}, 0);
  const LayerWeights& last = weights.layers.back();
  // Two huge inputs of the projection cancel each other.
  for (const int k : {3, 4}) {
    ScaleChannel(last, kU, k, 0);
    Element(last.uvqk.bias, 0, kU * kOutlierWidth + k) = 1e5F;
    Element(last.output_norm.weight, 0, k) = 0;
    Element(last.output_norm.bias, 0, k) = k == 3 ? 1 : -0.3F;
  }
  for (int row = 0; row < kOutlierHidden; ++row)
    Element(last.proj, row, 3) = 0.3F * Element(last.proj, row, 4);
  const Arithmetic chosen = ArithmeticOf(weights, CpuMath::kAuto);
  EXPECT_EQ(chosen.cpu_math, CpuMath::kFp32);
  EXPECT_EQ(chosen.version != 0, cpu::ChooseMath(CpuMath::kAuto, DType::kBf16) == CpuMath::kInt16);
  EXPECT_NE(ArithmeticOf(weights, CpuMath::kInt16).version, chosen.version);
  EXPECT_EQ(ArithmeticOf(weights, CpuMath::kFp32).version, 0U);
}

TEST(ArithmeticTest, AutoFallsBackToFp32ForAHeadThatMagnifiesTheError) {
  const Weights weights = WeightsWith({"None", [](const LayerWeights&) {}}, 0);
  // Two channels of the state differ by about as little as int16 can hold.
  for (const Tensor& table : weights.embeddings) {
    for (int64_t row = 0; row < table.rows; ++row) Element(table, row, 1) = Element(table, row, 0);
  }
  for (const LayerWeights& layer : weights.layers) {
    for (int k = 0; k < kOutlierWidth; ++k)
      Element(layer.proj, 1, k) = Element(layer.proj, 0, k) * (k % 2 == 0 ? 1 : 1.0001F);
    Element(layer.proj_bias, 0, 1) = Element(layer.proj_bias, 0, 0);
  }
  EXPECT_EQ(ArithmeticOf(weights, CpuMath::kInt16).version, 0U);

  for (int64_t row = 0; row < weights.head[0].weight.rows; ++row) {
    Element(weights.head[0].weight, row, 0) = 1e5F;
    Element(weights.head[0].weight, row, 1) = -1e5F;
  }
  EXPECT_EQ(ArithmeticOf(weights, CpuMath::kAuto).cpu_math, CpuMath::kFp32);
  EXPECT_NE(ArithmeticOf(weights, CpuMath::kInt16).version, 0U);
}

// Version 0 under `auto` shows that the trunk has decided, so no head or row can change the
// verdict.
TEST(ArithmeticTest, ADeepModelThatMagnifiesRoundingRunsInFp32) {
  ModelConfig config = SmallModelConfig(DType::kBf16, 64, 2, 32);
  config.num_layers = 32;
  const Arithmetic chosen = ArithmeticOf(Must(RandomWeights(config, 1)), CpuMath::kAuto);
  EXPECT_EQ(chosen.cpu_math, CpuMath::kFp32);
  EXPECT_EQ(chosen.version, 0U);
}

TEST(ArithmeticTest, TheLastLayersUAndQAreBalancedApartFromItsKAndV) {
  const Weights weights = WeightsWith({"None", [](const LayerWeights&) {}}, 0);
  for (const int quarter : {kV, kK}) {
    for (int row = 0; row < kOutlierWidth; ++row)
      Element(weights.layers.back().uvqk.weight, quarter * kOutlierWidth + row, 7) = 0;
  }
  const Arithmetic chosen = ArithmeticOf(weights, CpuMath::kInt16);
  EXPECT_EQ(chosen.version, 0U);
  EXPECT_TRUE(chosen.former_blocks_sound);

  std::mt19937_64 random(4);
  const Request request = RandomRequest(weights, 20, 3, random);
  Options options = WithMath(CpuMath::kInt16);
  const Model model = Must(MakeModel(weights, options));
  for (const OffloadCodec codec : {OffloadCodec::kNone, OffloadCodec::kInputs}) {
    options.offload_codec = codec;
    const KvCache cache = Must(KvCache::Open(options, model.kv_layout()));
    EXPECT_EQ(Must(ModelCore::Of(model)->Prepare(request, &cache)).former_keys != nullptr,
              codec == OffloadCodec::kNone);
  }
}

// The shift grows until the verdict turns, so some of these models are close to the limit.
TEST(ArithmeticTest, TheVerdictDependsNeitherOnThreadsNorOnTheHeadOrTheRows) {
  const Weights weights = WeightsWith({"None", [](const LayerWeights&) {}}, 0);
  Weights release = weights;  // It shares the layers' memory.
  const Weights other = Must(RandomWeights(weights.config, 2));
  release.head = other.head;
  release.embeddings = other.embeddings;
  uint32_t version = 0;
  for (float shift = 16; version == 0; shift *= 1.3F) {
    ASSERT_LT(shift, 1e6F);
    Element(weights.layers[0].input_norm.bias, 0, 0) += shift;
    for (int output = 0; output < 4 * kOutlierWidth; ++output) {
      const Affine& uvqk = weights.layers[0].uvqk;
      Element(uvqk.bias, 0, output) -= shift * Element(uvqk.weight, output, 0);
    }
    version = Must(ChooseArithmetic(weights, WithMath(CpuMath::kInt16, 1), true)).version;
    EXPECT_EQ(Must(ChooseArithmetic(release, WithMath(CpuMath::kInt16, 5), true)).version, version);
  }
}

TEST(ArithmeticTest, BlocksOfAnInt16ThatFailedServeOnlyItself) {
  std::mt19937_64 random(3);
  const Weights weights = WeightsWith({"Shift", CancelledShift}, 0);
  const Request request = RandomRequest(weights, 20, 3, random);
  const TempFolder folder;
  const auto tokens_from_ssd = [&](CpuMath math) {
    Options options = WithMath(math);
    options.ssd_cache_gb = 0.004;
    options.ssd_cache_dir = folder.path();
    options.ssd_admission = SsdAdmission::kAll;
    const Model model = Must(MakeModel(weights, options));
    EXPECT_EQ(model.cpu_math(), math == CpuMath::kInt16 ? "int16" : "fp32");
    KvCache cache = Must(KvCache::Open(options, model.kv_layout()));
    const Answer answer = Must(model.forward_with_kvcache({&request, 1}, cache))[0];
    EXPECT_TRUE(
        LogitsIdentical(answer.logits, Must(model.forward_nokvcache({&request, 1}))[0].logits));
    EXPECT_OK(cache.Flush());
    return answer.tokens.ssd;
  };
  EXPECT_EQ(tokens_from_ssd(CpuMath::kInt16), 0U);
  EXPECT_EQ(tokens_from_ssd(CpuMath::kAuto), 0U);
  EXPECT_EQ(tokens_from_ssd(CpuMath::kFp32), 40U);
  EXPECT_EQ(tokens_from_ssd(CpuMath::kInt16), 40U);
}

}  // namespace
}  // namespace reckv
