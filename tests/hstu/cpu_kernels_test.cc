// Every SIMD target that this machine has, against float64.
#include <gtest/gtest.h>

#include <atomic>
#include <numeric>
#include <thread>

#include "hstu/backend/cpu/backend.h"
#include "hstu/weights/files/model_files.h"
#include "tests/support/bare_forward.h"
#include "tests/support/hstu_goldens.h"
#include "tests/support/hstu_models.h"
#include "tests/support/hstu_reference.h"
#include "tests/support/status.h"

namespace reckv::cpu {
namespace {

constexpr DType kDTypes[] = {DType::kBf16, DType::kFp16, DType::kFp32};

std::vector<const Kernels*> AllKernels() {
  std::vector<const Kernels*> all;
  for (const CpuMath math : {CpuMath::kFp32, CpuMath::kInt16}) {
    std::ranges::copy(SupportedKernels(math), std::back_inserter(all));
  }
  return all;
}

std::string NameOf(const Kernels& kernels) {
  return kernels.target + std::string(kernels.math == CpuMath::kInt16 ? " int16" : " fp32") +
         (kernels.surveyor != nullptr ? ", trading" : "");
}

std::vector<Answer> Score(const Weights& weights, const Kernels& kernels, int threads,
                          std::span<const Request> batch) {
  std::vector<Answer> answers(batch.size());
  const auto backend = Must(CpuBackend::Create(weights, threads, kernels));
  EXPECT_OK(ForwardUncached(weights, *backend, batch, answers));
  return answers;
}

// SiLU of each of `inputs`, rounded to `dtype`, by way of a layer whose one weight is 1.
std::vector<float> SiluOf(const Kernels& kernels, DType dtype, std::vector<float> inputs) {
  const auto pool = Must(ThreadPool::Start(1));
  const float one = 1;
  const LinearSource layer{{{reinterpret_cast<const std::byte*>(&one), DType::kFp32, 1, 1}}};
  const PackedLinears packed = Must(PackLinears(kernels, *pool, {&layer, 1}));
  std::vector<float> outputs(inputs.size());
  std::vector<std::byte*> rows(inputs.size());
  for (size_t i = 0; i < rows.size(); ++i) rows[i] = reinterpret_cast<std::byte*>(&outputs[i]);
  const LinearJob job{
      packed.linears.data(), {{inputs.data(), 1}}, Finish::kSiluNarrow, {}, dtype, rows.data()};
  RunLinears(kernels, *pool, {&job, 1}, 0, static_cast<int>(inputs.size()));
  for (size_t i = 0; i < rows.size(); ++i) outputs[i] = LoadElement(dtype, rows[i], 0);
  return outputs;
}

TEST(CpuKernelsTest, SiluIsAccurateAndRoundsToNearestEven) {
  std::vector<float> inputs = {0, 1e-7F, -1e-6F, 3e-5F, 200, -200, 1e4F, 65519, 65520, 1e30F};
  // From 32 on SiLU changes nothing, so these include exact ties of both 16-bit types.
  for (int step = -64 * 64; step < 64 * 64; ++step) inputs.push_back(step / 64.0F);
  for (const Kernels* kernels : SupportedKernels(CpuMath::kFp32)) {
    SCOPED_TRACE(NameOf(*kernels));
    const std::vector<float> wide = SiluOf(*kernels, DType::kFp32, inputs);
    const std::vector<float> bf16 = SiluOf(*kernels, DType::kBf16, inputs);
    const std::vector<float> fp16 = SiluOf(*kernels, DType::kFp16, inputs);
    for (size_t i = 0; i < inputs.size(); ++i) {
      const double exact = reference::Silu(inputs[i]);
      ASSERT_NEAR(wide[i], exact, 1e-6 * std::abs(exact) + 1e-8) << inputs[i];
      ASSERT_EQ(bf16[i], reference::Rounded(DType::kBf16, wide[i])) << inputs[i];
      ASSERT_EQ(fp16[i], reference::Rounded(DType::kFp16, wide[i])) << inputs[i];
    }
    for (const DType dtype : kDTypes) EXPECT_TRUE(std::isnan(SiluOf(*kernels, dtype, {NAN})[0]));
  }
}

TEST(CpuKernelsTest, OddShapesMatchTheReference) {
  struct Shape {
    int hidden, heads, head_dim, events, candidates;
  };
  std::mt19937_64 random(1);
  int variant = 0;
  for (const DType dtype : kDTypes) {
    for (const Shape shape : {Shape{1, 1, 1, 3, 2}, Shape{7, 3, 5, 270, 13},
                              Shape{33, 2, 49, 40, 1}, Shape{70, 1, 64, 66, 25}}) {
      ModelConfig config = SmallModelConfig(dtype, shape.hidden, shape.heads, shape.head_dim);
      if (++variant % 2 == 0) config.position_buckets = 50;
      if (variant % 3 == 0) config.context_tables = {"user"};
      if (variant % 5 == 0) config.head_activation = Activation::kGelu;
      config.residual = variant % 7 != 0;
      Weights weights = Must(RandomWeights(config, variant));
      weights.layers[0].input_norm = {};
      weights.head[0].bias = {};
      // Mixed types, and K and V too fine for a rounding that falls the other way to matter.
      if (shape.candidates % 2 == 1 && shape.candidates > 1) weights.config.dtype = DType::kFp32;

      const Request batch[] = {RandomRequest(weights, shape.events, shape.candidates, random),
                               RandomRequest(weights, 0, 2, random)};
      const std::vector<double> expected[] = {ReferenceOutputs(weights, batch[0]),
                                              ReferenceOutputs(weights, batch[1])};
      for (const Kernels* kernels : AllKernels()) {
        const std::vector<Answer> answers = Score(weights, *kernels, 2, batch);
        for (size_t i = 0; i < answers.size(); ++i) {
          EXPECT_TRUE(LogitsNear(answers[i].logits, expected[i],
                                 CpuTolerance(weights.config.dtype, kernels->math) /
                                     (kernels->math == CpuMath::kFp32 ? 4 : 1)))
              << NameOf(*kernels) << ", variant " << variant << ", request " << i;
        }
      }
    }
  }
}

// The history arrives in random pieces, into shuffled pages of any size that start full of NaN.
std::vector<float> ScoreInPieces(const Weights& weights, Backend& backend, const Request& request,
                                 int page_size, std::mt19937_64& random) {
  const ModelConfig& config = weights.config;
  const int history = HistoryTokens(request);
  std::vector<int32_t> pages(DivCeil(history, page_size));
  std::iota(pages.begin(), pages.end(), 0);
  std::ranges::shuffle(pages, random);
  const size_t layer_bytes =
      pages.size() * page_size * 2 * config.attention_width() * ElementBytes(config.dtype);
  std::vector<std::byte> memory(config.num_layers * layer_bytes, std::byte{0xFF});
  const PagePool pool{memory.data(), layer_bytes, static_cast<int32_t>(pages.size()), page_size};

  Request warming = request;
  warming.candidates.clear();
  std::vector<float> logits;
  PassPlan plan;
  const auto pass = Must(backend.StartPass());
  for (TokenRange range; range.end < history;) {
    range = {range.end, std::min(history, range.end + 1 + static_cast<int>(random() % 200))};
    logits = Must(ForwardInPages(weights, range.end < history ? warming : request, range, pages,
                                 pool, *pass, plan));
  }
  return logits;
}

TEST(CpuKernelsTest, LogitsDoNotDependOnPiecesPagesThreadsOrNeighbours) {
  std::mt19937_64 random(2);
  for (const DType dtype : kDTypes) {
    const Weights weights = Must(RandomWeights(SmallModelConfig(dtype, 20, 2, 19), 3));
    const Request request = RandomRequest(weights, dtype == DType::kBf16 ? 321 : 90, 14, random);
    Request alone = request;
    alone.candidates = {request.candidates.back()};
    for (const Kernels* kernels : AllKernels()) {
      SCOPED_TRACE(NameOf(*kernels));
      const std::vector<float> whole = Score(weights, *kernels, 1, {&request, 1})[0].logits;
      const Request batch[] = {RandomRequest(weights, 7, 3, random), alone};
      EXPECT_TRUE(LogitsIdentical(Score(weights, *kernels, 3, batch)[1].logits,
                                  {whole.end() - 2, whole.end()}));
      const auto backend = Must(CpuBackend::Create(weights, 5, *kernels));
      for (const int page_size : {1, 48}) {
        EXPECT_TRUE(
            LogitsIdentical(ScoreInPieces(weights, *backend, request, page_size, random), whole));
      }
    }
  }
}

// Else one poisoned embedding would spoil the cached blocks of the history before it.
TEST(CpuKernelsTest, ALaterTokensNanStaysOutOfEarlierRows) {
  constexpr int kTokens = 20;
  constexpr int kHeadDim = 32;
  std::vector<float> page(size_t{2} * kTokens * kHeadDim, 1);
  std::fill(page.end() - kHeadDim, page.end(), NAN);
  std::vector<float> queries(size_t{kTokens} * kHeadDim, 1);
  const Arena scratch =
      Must(Arena::Map(AttentionTask::ScratchFloats(kTokens, kHeadDim) * sizeof(float)));
  const int32_t page_index = 0;
  for (const Kernels* kernels : AllKernels()) {
    std::vector<float> output(queries.size());
    kernels->attend({.kv = {reinterpret_cast<std::byte*>(page.data()), &page_index, kTokens,
                            DType::kFp32, kHeadDim * sizeof(float)},
                     .head_dim = kHeadDim,
                     .queries = {queries.data(), kHeadDim},
                     .output = {output.data(), kHeadDim},
                     .rows = kTokens,
                     .key_end = kTokens,
                     .scale = 1 / std::sqrt(float{kHeadDim})},
                    reinterpret_cast<float*>(scratch.data()));
    for (int row = 0; row + 1 < kTokens; ++row) {
      EXPECT_NEAR(output[row * kHeadDim], (row + 1) * reference::Silu(std::sqrt(kHeadDim)),
                  kernels->math == CpuMath::kFp32 ? 1e-4 : 0.05);
    }
    EXPECT_TRUE(std::isnan(output.back()));
  }
}

class GoldenKernelsTest : public testing::TestWithParam<const char*> {};

TEST_P(GoldenKernelsTest, EveryTargetAndTheReferenceMatch) {
  const std::filesystem::path folder = GoldenModelFolder(GetParam());
  if (folder.empty()) GTEST_SKIP() << kGoldenModelAbsent;
  const Weights weights = Must(LoadWeights(folder));
  const double tolerance = CpuTolerance(weights.config.dtype);
  const Goldens goldens = ReadGoldens(folder);
  for (size_t i = 0; i < goldens.requests.size(); ++i) {
    const Request& request = goldens.requests[i];
    if (HistoryTokens(request) > 300) continue;  // The best target takes these in another test.
    const std::vector<double> exact = ReferenceOutputs(weights, request);
    EXPECT_TRUE(LogitsNear({exact.begin(), exact.end()}, goldens.logits[i], tolerance)) << i;
    for (const Kernels* kernels : AllKernels()) {
      EXPECT_TRUE(LogitsNear(Score(weights, *kernels, 2, {&request, 1})[0].logits,
                             goldens.logits[i], CpuTolerance(weights.config.dtype, kernels->math)))
          << NameOf(*kernels) << ", request " << i;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Models, GoldenKernelsTest, testing::ValuesIn(kGoldenModels));

TEST(ThreadPoolTest, ConcurrentLoopsRunEachTaskOnceAndShareNoSeat) {
  const auto pool = Must(ThreadPool::Start(4));
  const auto caller = [&] {
    for (int tasks = 0; tasks < 100; ++tasks) {
      std::vector<int> runs(tasks);
      std::vector<std::atomic<bool>> taken(pool->threads());
      pool->For(tasks, 1e9, [&](int64_t task, int thread_index) {
        EXPECT_FALSE(taken.at(thread_index).exchange(true));
        ++runs[task];
        if (task % 32 == 0) std::this_thread::yield();
        taken[thread_index] = false;
      });
      ASSERT_EQ(runs, std::vector<int>(tasks, 1));
    }
  };
  const std::jthread callers[] = {std::jthread(caller), std::jthread(caller), std::jthread(caller)};
}

}  // namespace
}  // namespace reckv::cpu
