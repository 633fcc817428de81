// On the CPU, a value that is not finite reaches what depends on it, and nothing else.
#include <gtest/gtest.h>

#include "hstu/backend/cpu/backend.h"
#include "tests/hstu/model_test.h"
#include "tests/support/bare_forward.h"
#include "tests/support/hstu_reference.h"

namespace reckv {
namespace {

constexpr float kPoisons[] = {NAN, INFINITY, -INFINITY};

bool AllFinite(std::span<const float> values) {
  return std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
}

void ForEachKernels(absl::FunctionRef<void(const cpu::Kernels&)> body) {
  for (const CpuMath math : {CpuMath::kFp32, CpuMath::kInt16}) {
    for (const cpu::Kernels* kernels : cpu::SupportedKernels(math)) {
      SCOPED_TRACE(kernels->target + std::string(math == CpuMath::kInt16 ? " int16" : " fp32"));
      body(*kernels);
    }
  }
}

// One page of one head, whose rows straddle the end of a block of keys.
class OnePage {
 public:
  static constexpr int kTokens = cpu::kKeyBlock + 20;
  static constexpr int kRows = 45;
  static constexpr int kFirstRow = kTokens - kRows;
  static constexpr int kHeadDim = 32;
  static constexpr int kWindow = 11;

  explicit OnePage(DType dtype) : dtype_(dtype) {
    std::mt19937_64 random(1);
    std::normal_distribution<float> normal;
    for (int i = 0; i < 2 * kTokens * kHeadDim; ++i)
      StoreElement(dtype, normal(random), page_.data(), i);
    for (float& value : queries_) value = normal(random);
  }

  // `slot` counts the K of every token, and then their V.
  void Poison(int slot, float poison) {
    StoreElement(dtype_, poison, page_.data(), slot * kHeadDim + 5);
  }

  std::vector<float> Attend(const cpu::Kernels& kernels, bool with_gains) {
    const Arena scratch =
        Must(Arena::Map(cpu::AttentionTask::ScratchFloats(kRows, kHeadDim) * sizeof(float)));
    std::fill_n(scratch.data(), scratch.size(), std::byte{0xFF});
    const std::vector<float> gains(kHeadDim + cpu::kMaxPanelColumns, 4);
    const int32_t page_index = 0;
    std::vector<float> output(queries_.size(), NAN);
    kernels.attend(
        {.kv = {page_.data(), &page_index, kTokens, dtype_, kHeadDim * ElementBytes(dtype_)},
         .head_dim = kHeadDim,
         .queries = {queries_.data(), kHeadDim},
         .output = {output.data(), kHeadDim},
         .rows = kRows,
         .first_position = kFirstRow,
         .key_end = kTokens,
         .window = kWindow,
         .gains = with_gains ? cpu::ChannelGains{gains.data(), gains.data()} : cpu::ChannelGains()},
        reinterpret_cast<float*>(scratch.data()));
    return output;
  }

 private:
  DType dtype_;
  std::vector<std::byte> page_ = std::vector<std::byte>(sizeof(float) * 2 * kTokens * kHeadDim);
  std::vector<float> queries_ = std::vector<float>(size_t{kRows} * kHeadDim);
};

void ExpectOnlyItsWindowSpoiled(const cpu::Kernels& kernels, DType dtype, int slot, float poison) {
  const bool with_gains = poison < 0;
  OnePage page(dtype);
  const std::vector<float> clean = page.Attend(kernels, with_gains);
  page.Poison(slot, poison);
  const std::vector<float> output = page.Attend(kernels, with_gains);
  for (int row = 0; row < OnePage::kRows; ++row) {
    const auto row_of = [&](const std::vector<float>& all) {
      return std::span(all).subspan(row * OnePage::kHeadDim, OnePage::kHeadDim);
    };
    const int distance = OnePage::kFirstRow + row - slot % OnePage::kTokens;
    ASSERT_TRUE(distance >= 0 && distance <= OnePage::kWindow
                    ? !AllFinite(row_of(output))
                    : std::ranges::equal(row_of(output), row_of(clean)))
        << poison << " in slot " << slot << " of type " << static_cast<int>(dtype) << ", distance "
        << distance;
  }
}

TEST(NonFiniteTest, AKeyOrValueReachesExactlyTheRowsThatSeeIt) {
  ForEachKernels([](const cpu::Kernels& kernels) {
    for (const DType dtype : {DType::kBf16, DType::kFp16, DType::kFp32}) {
      for (const float poison : kPoisons) {
        for (const int slot : {cpu::kKeyBlock - 6, OnePage::kTokens + cpu::kKeyBlock - 6})
          ExpectOnlyItsWindowSpoiled(kernels, dtype, slot, poison);
      }
    }
  });
}

// Q, K and V are near fp16's limit, so the sums pass 10¹⁹ and their squares pass a float's limit.
TEST(NonFiniteTest, AnFp16ModelsAttentionSumsDoNotOverflow) {
  std::mt19937_64 random(2);
  ModelConfig config = SmallModelConfig(DType::kFp16, 16, 1, 32);
  config.form.attention_scale = 16;
  config.scaling_seqlen = 4096;
  config.num_layers = 1;
  const Weights weights = Must(RandomWeights(config, 1));
  auto* const bias = const_cast<std::byte*>(weights.layers[0].uvqk.bias.data);
  for (int i = 32; i < 4 * 32; ++i)
    StoreElement(config.dtype, i < 2 * 32 && i % 2 == 0 ? 10000 : 60000, bias, i);
  const Request request = RandomRequest(weights, 80, 2, random);
  const std::vector<double> expected = ReferenceOutputs(weights, request);
  ForEachKernels([&](const cpu::Kernels& kernels) {
    Answer answer;
    const auto backend = Must(cpu::CpuBackend::Create(weights, 2, kernels));
    ASSERT_OK(ForwardUncached(weights, *backend, {&request, 1}, {&answer, 1}));
    EXPECT_TRUE(LogitsNear(answer.logits, expected, CpuTolerance(config.dtype)));
  });
}

// A stack with biases, in a gpu tier whose pages the spoiled histories have all used.
class SpoiledStackTest : public testing::TestWithParam<std::tuple<CpuMath, OffloadCodec>> {
 protected:
  static constexpr int kHidden = 24;
  static constexpr int kTokens = 5 * kPageSize + 3;

  SpoiledStackTest() {
    config_.format = 2;
    config_.kind = ModelKind::kStack;
    config_.head_sizes.clear();
    config_.action_table.reset();
    options_.gpu_cache_gb = BlocksInGiB(config_, kPageSize, 16);
    std::tie(options_.cpu_math, options_.offload_codec) = GetParam();
    std::mt19937_64 random(3);
    std::normal_distribution<float> normal;
    for (float& value : clean_) value = normal(random);
  }

  static StackRequest Ask(const std::vector<float>& history, const std::vector<float>& candidates) {
    return {.user = 7, .history = {history.data(), kTokens}, .candidates = {candidates.data(), 3}};
  }

  ModelConfig config_ = SmallModelConfig(DType::kFp16, kHidden, 2, 16);
  Options options_ = CpuOptions();
  std::vector<float> clean_ = std::vector<float>(size_t{kTokens} * kHidden);
};

TEST_P(SpoiledStackTest, NoBlockIsStoredSpoiledUnderACleanKeyOrCleanUnderASpoiledOne) {
  const Stack stack = Must(MakeStack(Must(RandomWeights(config_, 1)), options_));
  const StackRequest clean = Ask(clean_, clean_);
  const auto from_host = [&](const StackRequest& request, KvCache& cache) {
    EXPECT_OK(cache.Flush());
    EXPECT_OK(cache.Evict(Tier::kGpu));
    return Must(stack.Forward({&request, 1}, &cache))[0];
  };
  const std::vector<float> expected = Must(stack.Forward({&clean, 1}, nullptr))[0].states;
  const OffloadCodec rounding = RoundingOf(options_.offload_codec);
  for (const float poison : kPoisons) {
    KvCache cache = Must(KvCache::Open(options_, stack.kv_layout()));
    std::vector<float> history = clean_;
    history[(4 * kPageSize + 2) * kHidden + 1] = poison;
    const StackRequest spoiled = Ask(history, clean_);
    EXPECT_FALSE(AllFinite(Must(stack.Forward({&spoiled, 1}, &cache))[0].states));

    const StackAnswer again = from_host(spoiled, cache);
    EXPECT_EQ(again.tokens.cpu, 5U * kPageSize);
    EXPECT_FALSE(AllFinite(again.states)) << poison;
    const StackAnswer hit = from_host(clean, cache);
    EXPECT_EQ(hit.tokens.cpu, 4U * kPageSize);
    EXPECT_TRUE(StatesNear(hit.states, expected, rounding == OffloadCodec::kNone ? 0 : 0.1));
  }
}

TEST_P(SpoiledStackTest, OtherCandidatesAndRequestsOfTheBatchKeepTheirBits) {
  const Stack stack = Must(MakeStack(Must(RandomWeights(config_, 1)), options_));
  const StackRequest clean = Ask(clean_, clean_);
  std::vector<float> expected = Must(stack.Forward({&clean, 1}, nullptr))[0].states;
  expected.erase(expected.begin() + kHidden, expected.begin() + 2 * kHidden);
  for (const float poison : kPoisons) {
    KvCache cache = Must(KvCache::Open(options_, stack.kv_layout()));
    std::vector<float> spoiled = clean_;
    spoiled[kHidden + 1] = poison;
    const StackRequest batch[] = {Ask(spoiled, clean_), Ask(clean_, spoiled)};
    const std::vector<StackAnswer> answers = Must(stack.Forward(batch, &cache));
    EXPECT_FALSE(AllFinite(answers[0].states));
    std::vector<float> states = answers[1].states;
    EXPECT_FALSE(AllFinite(std::span(states).subspan(kHidden, kHidden)));
    states.erase(states.begin() + kHidden, states.begin() + 2 * kHidden);
    EXPECT_TRUE(StatesIdentical(states, expected));
  }
}

INSTANTIATE_TEST_SUITE_P(Codecs, SpoiledStackTest,
                         testing::Combine(testing::Values(CpuMath::kFp32, CpuMath::kInt16),
                                          testing::Values(OffloadCodec::kNone, OffloadCodec::kInt8,
                                                          OffloadCodec::kInputs,
                                                          OffloadCodec::kInputsInt8)));

}  // namespace
}  // namespace reckv
