// A NaN or an infinity reaches what depends on it and nothing else, and fp16 makes none of its own.
#include <cmath>
#include <optional>
#include <tuple>

#include "tests/cuda/models.h"
#include "tests/cuda/targets.h"

namespace reckv {
namespace {

using testing::Each;
using testing::IsNan;

constexpr size_t kHidden = 16;
constexpr int kTokens = 48;  // Three pages, in one tile of attention.

std::vector<float> RandomTokens() {
  std::vector<float> vectors(kTokens * kHidden);
  std::mt19937_64 random;
  for (float& value : vectors) value = std::normal_distribution<float>()(random);
  return vectors;
}

class NonFinite : public EachTargetTest {
 protected:
  void Open(DType dtype, int window = 0, OffloadCodec codec = OffloadCodec::kNone) {
    ModelConfig config = StackConfig(SmallModelConfig(dtype, kHidden, 1, 32));
    config.form.window = window;
    options_ = TinyOptions(target().device);
    options_.offload_codec = codec;
    options_.cuda_passes = 1;
    stack_ = Must(MakeStack(Must(RandomWeights(config, 1)), options_));
  }
  void TearDown() override {
    stack_.reset();
    EachTargetTest::TearDown();
  }

  std::vector<float> Spoiled(int token, float poison) const {
    std::vector<float> vectors = clean_;
    vectors[token * kHidden + 3] = poison;
    return vectors;
  }
  StackRequest RequestFor(const std::vector<float>& history) const {
    return {.history = {history.data(), kTokens}, .candidates = {clean_.data(), 2}};
  }
  StackAnswer Ask(const std::vector<float>& history, KvCache* cache = nullptr) const {
    const StackRequest request = RequestFor(history);
    return Must(stack_->Forward({&request, 1}, cache))[0];
  }

  const std::vector<float> clean_ = RandomTokens();
  Options options_;
  std::optional<Stack> stack_;
};

TEST_P(NonFinite, EarlierBlocksAreStoredCleanAndLaterOnesSpoiled) {
  for (const auto& [dtype, codec, poison] : {std::tuple{DType::kBf16, OffloadCodec::kNone, NAN},
                                             {DType::kFp16, OffloadCodec::kInt8, INFINITY},
                                             {DType::kFp16, OffloadCodec::kInputs, NAN},
                                             {DType::kFp32, OffloadCodec::kInputsInt8, NAN}}) {
    SCOPED_TRACE(static_cast<int>(codec));
    Open(dtype, /*window=*/0, codec);
    KvCache cache = Must(KvCache::Open(options_, stack_->kv_layout()));
    const std::vector<float> spoiled = Spoiled(40, poison);
    EXPECT_THAT(Ask(spoiled, &cache).states, Each(IsNan()));
    ASSERT_OK(cache.Flush());
    ASSERT_OK(cache.Evict(Tier::kGpu));

    const StackAnswer hit = Ask(clean_, &cache);
    EXPECT_EQ(hit.tokens.cpu, 32);
    EXPECT_TRUE(StatesNear(hit.states, Ask(clean_).states, 0.02));
    const StackAnswer again = Ask(spoiled, &cache);
    EXPECT_EQ(again.tokens.cpu, 16);
    EXPECT_THAT(again.states, Each(IsNan()));
  }
}

// Two layers carry a token two windows far, and the candidates are at position 48.
TEST_P(NonFinite, TokensPastTheWindowAreClean) {
  for (const DType dtype : {DType::kBf16, DType::kFp16, DType::kFp32}) {
    Open(dtype, /*window=*/8);
    EXPECT_TRUE(StatesIdentical(Ask(Spoiled(31, NAN)).states, Ask(clean_).states));
    EXPECT_THAT(Ask(Spoiled(32, NAN)).states, Each(IsNan()));
  }
}

TEST_P(NonFinite, OtherRequestsAndCandidatesAreClean) {
  Open(DType::kBf16);
  const std::vector<float> spoiled = Spoiled(0, NAN);
  std::vector<StackRequest> batch = {RequestFor(spoiled), RequestFor(clean_)};
  batch[1].candidates.data = spoiled.data();
  const std::vector<float> states = Must(stack_->Forward(batch, nullptr))[1].states;
  const std::vector<float> alone = Ask(clean_).states;
  EXPECT_THAT(std::span(states).first(kHidden), Each(IsNan()));
  EXPECT_TRUE(StatesNear({states.begin() + kHidden, states.end()},
                         std::vector(alone.begin() + kHidden, alone.end()), 0.02));
}

INSTANTIATE_TEST_SUITE_P(On, NonFinite, testing::ValuesIn(Targets()),
                         testing::PrintToStringParamName());

using Fp16Attention = TargetTest;

// A small divisor takes the sums past 65,504, and a large scale takes the weights there too.
TEST_F(Fp16Attention, DoesNotOverflowWhereFloatDoesNot) {
  for (const LayerForm& form :
       {LayerForm{}, LayerForm{.attention_scale = 1e5F}, LayerForm{.concat_output = true},
        LayerForm{.group_norm = true, .concat_output = true}}) {
    for (const int head_dim : {32, 7}) {
      SCOPED_TRACE(testing::Message() << "d " << head_dim << ", concat " << form.concat_output);
      ModelConfig config = SmallModelConfig(DType::kFp16, kHidden, 2, head_dim);
      config.format = 2;
      config.form = form;
      config.scaling_seqlen = 1e-5F;
      CheckedModel model(config, TinyOptions("cuda"));
      model.Check({model.MakeRequest(41, 3), model.MakeRequest(0, 2)});
    }
  }
}

}  // namespace
}  // namespace reckv
