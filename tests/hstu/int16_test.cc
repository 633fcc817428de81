// The int16 kernels at the edges of their range, on every SIMD target that this machine has.
#include <gtest/gtest.h>

#include <cstring>
#include <list>
#include <numeric>

#include "hstu/backend/cpu/backend.h"
#include "hstu/backend/cpu/processor.h"
#include "tests/support/bare_forward.h"
#include "tests/support/hstu_models.h"
#include "tests/support/hstu_reference.h"
#include "tests/support/status.h"

namespace reckv::cpu {
namespace {

using Rows = std::vector<std::vector<float>>;

// A linear layer, and room for its inputs.
class Int16Linear {
 public:
  Int16Linear(const Kernels& kernels, const Rows& weights, size_t rows)
      : kernels_(kernels),
        pairs_(rows * Matrix::StrideFor(weights[0].size())),
        units_(rows, 1),
        surveys_(rows),
        input_{{pairs_.data(), pairs_.size() / rows}, units_.data(), surveys_.data()} {
    std::vector<float> flat;
    for (const std::vector<float>& row : weights) flat.insert(flat.end(), row.begin(), row.end());
    const LinearSource layer{{{reinterpret_cast<std::byte*>(flat.data()), DType::kFp32,
                               std::ssize(weights), std::ssize(weights[0])}}};
    packed_ = Must(PackLinears(kernels, *pool_, {&layer, 1}));
  }

  const LinearInput& input() const { return input_; }

  Rows Run() const {
    const PackedLinear& weights = packed_.linears.front();
    const size_t stride = Matrix::StrideFor(weights.outputs);
    std::vector<float> sums(units_.size() * stride);
    const LinearJob job{&weights, input_, Finish::kStore, {sums.data(), stride}};
    RunLinears(kernels_, *pool_, {&job, 1}, 0, static_cast<int>(units_.size()));
    Rows outputs;
    for (size_t i = 0; i < units_.size(); ++i)
      outputs.emplace_back(job.output.row(i), job.output.row(i) + weights.outputs);
    return outputs;
  }

 private:
  const Kernels& kernels_;
  std::unique_ptr<ThreadPool> pool_ = Must(ThreadPool::Start(1));
  PackedLinears packed_;
  std::vector<float> pairs_;
  std::vector<float> units_;
  std::vector<RowSurvey> surveys_;
  LinearInput input_;
};

// inputs · weightsᵀ.
Rows Int16Product(const Kernels& kernels, const Rows& inputs, const Rows& weights) {
  const Int16Linear linear(kernels, weights, inputs.size());
  for (int row = 0; row < std::ssize(inputs); ++row) {
    std::ranges::copy(inputs[row], linear.input().rows.row(row));
    QuantizeRow(kernels, linear.input(), row, static_cast<int>(inputs[row].size()));
  }
  return linear.Run();
}

double ExactDot(const std::vector<float>& one, const std::vector<float>& other) {
  return std::inner_product(one.begin(), one.end(), other.begin(), 0.0, std::plus(),
                            [](double a, double b) { return a * b; });
}

// A row times itself is the largest sum there can be.
TEST(Int16Test, NoRowOverflowsAtAnyWidth) {
  std::mt19937_64 random(1);
  std::normal_distribution<float> normal;
  for (const int depth : {1, 2, 33, 1024, 1 << 16}) {
    Rows rows(8, std::vector<float>(depth));  // The first stays zero.
    for (int k = 0; k < depth; ++k) {
      rows[1][k] = 1;
      rows[2][k] = k % 2 == 0 ? -3e15F : 3e15F;
      rows[3][k] = 1e-12F * normal(random);
      rows[4][k] = rows[5][k] = normal(random);
    }
    rows[5][depth / 2] = 1e9F;
    rows[6][0] = -1;
    rows[7] = rows[1];
    rows[7][depth - 1] = 100;
    for (const Kernels* kernels : SupportedKernels(CpuMath::kInt16)) {
      const Rows products = Int16Product(*kernels, rows, rows);
      for (size_t i = 0; i < rows.size(); ++i) {
        for (size_t j = 0; j < rows.size(); ++j) {
          // Each factor is off by at most half a unit in every element.
          const double norms = std::sqrt(ExactDot(rows[i], rows[i]) * ExactDot(rows[j], rows[j]));
          ASSERT_NEAR(products[i][j], ExactDot(rows[i], rows[j]),
                      norms * (std::sqrt(depth) + 32) / 32000)
              << kernels->target << ", depth " << depth << ", rows " << i << " and " << j;
        }
      }
    }
  }
}

TEST(Int16Test, ARowThatIsNotFiniteSpoilsOnlyItself) {
  const std::vector<float> ones(40, 1);
  for (const float poison : {NAN, INFINITY, -INFINITY}) {
    std::vector<float> poisoned = ones;
    poisoned[37] = poison;
    for (const Kernels* kernels : SupportedKernels(CpuMath::kInt16)) {
      const Rows products = Int16Product(*kernels, {ones, poisoned, ones}, {ones, poisoned});
      EXPECT_NEAR(products[0][0], 40, 0.01);
      EXPECT_EQ(products[2][0], products[0][0]);
      EXPECT_FALSE(std::isfinite(products[1][0]));
      EXPECT_FALSE(std::isfinite(products[0][1]));
    }
  }
}

// Equal scores times equal values is the largest sum in a block of keys.
TEST(Int16Test, AFullBlockOfEqualKeysDoesNotOverflow) {
  constexpr int kHeadDim = 4;
  std::vector<float> page(size_t{2} * kKeyBlock * kHeadDim, 50);
  std::vector<float> query(kHeadDim, 1);
  const Arena scratch = Must(Arena::Map(AttentionTask::ScratchFloats(1, kHeadDim) * sizeof(float)));
  const int32_t page_index = 0;
  for (const Kernels* kernels : SupportedKernels(CpuMath::kInt16)) {
    std::vector<float> output(kHeadDim);
    kernels->attend({.kv = {reinterpret_cast<std::byte*>(page.data()), &page_index, kKeyBlock,
                            DType::kFp32, kHeadDim * sizeof(float)},
                     .head_dim = kHeadDim,
                     .queries = {query.data(), kHeadDim},
                     .output = {output.data(), kHeadDim},
                     .rows = 1,
                     .first_position = kKeyBlock,
                     .key_end = kKeyBlock,
                     .scale = 0.5F},
                    reinterpret_cast<float*>(scratch.data()));
    EXPECT_NEAR(output[0] / (kKeyBlock * 100 * 50), 1, 1e-3) << kernels->target;
  }
}

TEST(Int16Test, APoisonedEmbeddingStaysInItsOwnRequest) {
  std::mt19937_64 random(2);
  Weights weights = Must(RandomWeights(SmallModelConfig(DType::kBf16, 40, 2, 24), 1));
  Tensor& items = weights.embeddings[0];
  std::vector<std::byte> table(items.bytes().begin(), items.bytes().end());
  items.data = table.data();
  std::vector<Request> batch(3);
  for (Request& request : batch) request = RandomRequest(weights, 20, 3, random);
  const int64_t item = batch[1].items[10];

  for (const Kernels* kernels : SupportedKernels(CpuMath::kInt16)) {
    const auto backend = Must(CpuBackend::Create(weights, 2, *kernels));
    const auto score_with = [&](float value) {
      StoreElement(items.dtype, value, table.data(), item * items.columns);
      std::vector<Answer> answers(batch.size());
      EXPECT_OK(ForwardUncached(weights, *backend, batch, answers));
      return answers;
    };
    const std::vector<Answer> clean = score_with(0);
    for (const float poison : {NAN, INFINITY, 1e15F}) {
      const std::vector<Answer> answers = score_with(poison);
      EXPECT_TRUE(LogitsIdentical(answers[0].logits, clean[0].logits));
      EXPECT_TRUE(LogitsIdentical(answers[2].logits, clean[2].logits));
      EXPECT_EQ(std::isfinite(answers[1].logits[0]), std::isfinite(poison)) << kernels->target;
    }
  }
}

TEST(Int16Test, ChannelsWithHugeGainsAndTinyWeightsCostNoPrecision) {
  std::mt19937_64 random(3);
  Weights weights = Must(RandomWeights(SmallModelConfig(DType::kFp32, 64, 2, 32), 1));
  const Request request = RandomRequest(weights, 30, 8, random);
  const std::vector<double> expected = ReferenceOutputs(weights, request);
  std::list<std::vector<float>> copies;
  const auto stretch = [&](Tensor& tensor, float factor) {
    std::vector<float>& values = copies.emplace_back(tensor.rows * tensor.columns);
    std::memcpy(values.data(), tensor.data, tensor.size_bytes());
    for (size_t i = 0; i < values.size(); i += 16) values[i] *= factor;
    tensor.data = reinterpret_cast<const std::byte*>(values.data());
  };
  for (LayerWeights& layer : weights.layers) {
    for (Affine* norm : {&layer.input_norm, &layer.output_norm}) {
      stretch(norm->weight, 1024);
      stretch(norm->bias, 1024);
    }
    stretch(layer.uvqk.weight, 1.0F / 1024);
    stretch(layer.proj, 1.0F / 1024);
  }
  const auto backend =
      Must(CpuBackend::Create(weights, 1, *SupportedKernels(CpuMath::kInt16).front()));
  Answer answer;
  ASSERT_OK(ForwardUncached(weights, *backend, {&request, 1}, {&answer, 1}));
  EXPECT_TRUE(LogitsNear(answer.logits, expected, CpuTolerance(DType::kFp32, CpuMath::kInt16)));
}

// The kernels that trade multiplications for additions, beside the same target's plain ones.
class TradingTest : public testing::Test {
 protected:
  void SetUp() override {
    for (const Kernels* kernels : SupportedKernels(CpuMath::kInt16)) {
      if (std::string_view(kernels->target) == "AVX3")
        (kernels->surveyor != nullptr ? trading_ : plain_) = kernels;
    }
    if (trading_ == nullptr) GTEST_SKIP() << "this processor has no AVX-512 VNNI";
  }

  const Kernels* trading_ = nullptr;
  const Kernels* plain_ = nullptr;
};

TEST_F(TradingTest, GivesWayJustWhereTwoElementsCouldLeaveInt16) {
  // A weight that is alone in its column becomes ±32,700. Each place has one of either sign.
  constexpr int kDepth = 40;
  constexpr int kRoom = INT16_MAX - 32700;
  Rows weights(size_t{2} * kDepth, std::vector<float>(kDepth));
  for (size_t column = 0; column < weights.size(); ++column)
    weights[column][column / 2] = column % 2 == 0 ? 1 : -1;
  std::mt19937 random(1);
  for (const int rows : {1, 2, 7, 10, 23}) {
    for (const int extreme : {kRoom, -kRoom, kRoom + 1, -kRoom - 2, INT16_MAX, INT16_MIN}) {
      SCOPED_TRACE(testing::Message() << rows << " rows, with " << extreme);
      const Int16Linear plain(*plain_, weights, rows);
      const Int16Linear trading(*trading_, weights, rows);
      for (int row = 0; row < rows; ++row) {
        int16_t elements[kDepth];
        for (int16_t& element : elements) element = static_cast<int16_t>(random() % kRoom);
        if (row == 0 || random() % 4 == 0)
          elements[random() % kDepth] = static_cast<int16_t>(extreme);
        std::memcpy(plain.input().rows.row(row), elements, sizeof(elements));
        std::memcpy(trading.input().rows.row(row), elements, sizeof(elements));
        trading.input().Survey(trading_->surveyor, row, kDepth);
      }
      EXPECT_EQ(trading.Run(), plain.Run());
      // A false cross shows whether the first tile traded.
      trading.input().surveys[0].cross += 1000;
      EXPECT_EQ(trading.Run() != plain.Run(), std::abs(extreme) <= kRoom);
    }
  }
}

// Wide rows trade, narrow ones mostly give way, and those between do some of each.
TEST_F(TradingTest, ChangesNoBitOfALogit) {
  std::mt19937_64 random(4);
  for (const int width : {3, 14, 64, 70}) {
    ModelConfig config = SmallModelConfig(DType::kBf16, width + 1, 2, width);
    config.form.window = width == 70 ? 100 : 0;
    const Weights weights = Must(RandomWeights(config, width));
    const Request request = RandomRequest(weights, 150, 19, random);
    const auto logits = [&](const Kernels& kernels) {
      Answer answer;
      EXPECT_OK(ForwardUncached(weights, *Must(CpuBackend::Create(weights, 2, kernels)),
                                {&request, 1}, {&answer, 1}));
      return answer.logits;
    };
    EXPECT_TRUE(LogitsIdentical(logits(*trading_), logits(*plain_))) << width;
  }
}

TEST(Int16Test, AutoLeavesTheFinerTypesInFp32AndANamedMathStands) {
  EXPECT_EQ(ChooseMath(CpuMath::kAuto, DType::kFp16), CpuMath::kFp32);
  EXPECT_EQ(ChooseMath(CpuMath::kAuto, DType::kFp32), CpuMath::kFp32);
  EXPECT_EQ(ChooseMath(CpuMath::kInt16, DType::kFp32), CpuMath::kInt16);
  EXPECT_EQ(ChooseMath(CpuMath::kFp32, DType::kBf16), CpuMath::kFp32);
  if (HasVnni()) {
    EXPECT_EQ(ChooseMath(CpuMath::kAuto, DType::kBf16), CpuMath::kInt16);
  }
}

}  // namespace
}  // namespace reckv::cpu
