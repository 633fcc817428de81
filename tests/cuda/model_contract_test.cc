// The ranker and its cache, end to end, on every kind of device.
#include <filesystem>
#include <thread>

#include "hstu/backend/cuda/cuda_backend.h"
#include "reckv/engine.h"
#include "tests/cuda/bare_pass.h"
#include "tests/cuda/models.h"
#include "tests/cuda/targets.h"
#include "tests/support/bare_forward.h"
#include "tests/support/hstu_goldens.h"
#include "tests/support/hstu_variants.h"
#include "tests/support/temp_folder.h"

namespace reckv {
namespace {

using testing::HasSubstr;

class ModelContract : public EachTargetTest {
 protected:
  void CheckAllScenarios(bool graphs, OffloadCodec codec = OffloadCodec::kNone) {
    const TempFolder ssd;
    Options options = TinyOptions(target().device);
    options.cuda_graphs = graphs;
    options.offload_codec = codec;
    options.ssd_cache_gb = ToGiB(4 * kMiB);
    options.ssd_cache_dir = ssd.path();
    CheckedModel model(TinyConfig(), options);
    KvCache cache = Must(KvCache::Open(options, model->kv_layout()));

    // One shape, recorded and then replayed, each time with other pages and tokens.
    for (int round = 0; round < 3; ++round) {
      SCOPED_TRACE(round);
      const std::vector<Request> batch = {model.MakeRequest(33 + round, 5 - round),
                                          model.MakeRequest(17, 2)};
      const uint64_t tail = 4 + 2 * round;
      EXPECT_EQ(model.Check(batch), TokenCounts{.computed = 96 + tail});
      EXPECT_EQ(model.Check(batch, &cache), TokenCounts{.computed = 96 + tail});
      ASSERT_OK(cache.Flush());
      EXPECT_EQ(model.Check(batch, &cache), (TokenCounts{.gpu = 96, .computed = tail}));
      ASSERT_OK(cache.Evict(Tier::kGpu));
      EXPECT_EQ(model.Check(batch, &cache), (TokenCounts{.cpu = 96, .computed = tail}));
      ASSERT_OK(cache.Evict(Tier::kGpu));
      ASSERT_OK(cache.Evict(Tier::kCpu));
      EXPECT_EQ(model.Check(batch, &cache), (TokenCounts{.ssd = 96, .computed = tail}));
    }
    EXPECT_EQ(cache.Stats().device_errors, 0);
  }

  // Users who keep coming back with longer histories, from three threads.
  static CacheStats RunUnderLoad(const Options& options) {
    CheckedModel model(TinyConfig(), options);
    KvCache cache = Must(KvCache::Open(options, model->kv_layout()));
    std::vector<Request> everyone(9);
    std::vector<std::jthread> threads;
    for (int thread = 0; thread < 3; ++thread) {
      threads.emplace_back([&, thread] {
        std::mt19937_64 random(thread);
        const std::span users = std::span(everyone).subspan(3 * thread, 3);
        for (Request& user : users) user = RandomRequest(model.weights(), 20, 3, random);
        for (int turn = 0; turn < 15; ++turn) {
          Request& user = users[random() % users.size()];
          AppendEvents(model.weights(), static_cast<int>(random() % 7), random, user);
          model.Check({user}, &cache);
        }
      });
    }
    threads.clear();
    // However the threads were scheduled, this evicts, and then meets a user on the host.
    for (int pass = 0; pass < 2; ++pass) {
      for (const Request& user : everyone) {
        model.Check({user}, &cache);
        EXPECT_OK(cache.Flush());
      }
      std::ranges::reverse(everyone);
    }
    EXPECT_OK(cache.Evict(Tier::kGpu));
    model.Check({everyone.front()}, &cache);
    EXPECT_OK(cache.Flush());
    return cache.Stats();
  }
};

TEST_P(ModelContract, EveryTierGivesTheRightLogitsWithGraphs) { CheckAllScenarios(true); }
TEST_P(ModelContract, EveryTierGivesTheRightLogitsWithoutGraphs) { CheckAllScenarios(false); }

TEST_P(ModelContract, EveryTierGivesTheRightLogitsFromInputs) {
  CheckAllScenarios(true, OffloadCodec::kInputs);
}

// With an odd width, positions, and a request that only warms the cache.
TEST_P(ModelContract, EachFormOfInputsIsRestored) {
  ModelConfig config = SmallModelConfig(DType::kFp16, 19, 1, 32);
  config.num_layers = 3;
  config.position_buckets = 40;
  for (const auto& [codec, tolerance] : {std::pair{OffloadCodec::kInputs, 0.01},
                                         {OffloadCodec::kInputsInt8, 0.02},
                                         {OffloadCodec::kInputsInt4, 0.2}}) {
    Options options = TinyOptions(target().device);
    options.cuda_graphs = codec != OffloadCodec::kInputs;
    options.offload_codec = codec;
    CheckedModel model(config, options);
    KvCache cache = Must(KvCache::Open(options, model->kv_layout()));
    const Request request = model.MakeRequest(16, 3);
    Request warming = request;
    warming.candidates.clear();
    model.Check({warming}, &cache);
    ASSERT_OK(cache.Flush());
    ASSERT_OK(cache.Evict(Tier::kGpu));
    EXPECT_EQ(model.Check({warming}, &cache), TokenCounts{.cpu = 32});
    ASSERT_OK(cache.Flush());
    const Answer answer = Must(model->forward_with_kvcache({&request, 1}, cache))[0];
    EXPECT_EQ(answer.tokens, TokenCounts{.gpu = 32});
    EXPECT_TRUE(LogitsNear(answer.logits, ReferenceOutputs(model.weights(), request), tolerance));
  }
}

TEST_P(ModelContract, InputsUnderLoadNeverChangeAScore) {
  Options options = TinyOptions(HasTwoGpus() ? "cuda:0,1" : target().device, 16, 24);
  options.offload_codec = OffloadCodec::kInputs;
  const CacheStats stats = RunUnderLoad(options);
  EXPECT_GT(stats.tokens.cpu, 0);
  EXPECT_EQ(stats.device_errors, 0);
}

TEST_P(ModelContract, EvictionUnderLoadNeverChangesAScore) {
  const CacheStats stats = RunUnderLoad(TinyOptions(target().device, 16, 24));
  EXPECT_GT(stats.evicted_blocks.gpu, 0);
  EXPECT_GT(stats.tokens.cpu, 0);
  EXPECT_EQ(stats.device_errors, 0);
  EXPECT_EQ(stats.leased_blocks, 0);
}

TEST_P(ModelContract, TwoGpusShareTheLoad) {
  if (!HasTwoGpus()) GTEST_SKIP() << "this needs two GPUs";
  const CacheStats stats = RunUnderLoad(TinyOptions("cuda:0,1", 12, 24));
  EXPECT_EQ(stats.device, "cuda:0,1");
  EXPECT_GT(stats.tokens.gpu, 0);
  EXPECT_EQ(stats.device_errors, 0);
}

TEST_P(ModelContract, AnEngineServesFromEveryDevice) {
  for (const OffloadCodec codec : {OffloadCodec::kNone, OffloadCodec::kInputs}) {
    Options options = TinyOptions(HasTwoGpus() ? "cuda:0,1" : target().device, /*gpu_blocks=*/12);
    options.offload_codec = codec;
    CheckedModel model(TinyConfig(), options);
    KvCache cache = Must(KvCache::Open(options, model->kv_layout()));
    Engine engine = Must(Engine::Start(*model, &cache, options));
    std::vector<Request> users(8);
    for (Request& user : users) user = model.MakeRequest(17, 2);
    for (int round = 0; round < 2; ++round) {
      std::vector<Engine::Submission> submissions;
      submissions.reserve(users.size());
      for (const Request& user : users) {
        submissions.push_back(engine.Submit(user));
        if (round == 0) submissions.back().answer.wait();  // Idle devices take new users in turn.
      }
      for (size_t i = 0; i < users.size(); ++i) {
        EXPECT_TRUE(LogitsNear(Must(submissions[i].answer.get()).logits,
                               ReferenceOutputs(model.weights(), users[i]),
                               GpuTolerance(DType::kFp16)));
      }
      ASSERT_OK(cache.Flush());
      EXPECT_GT(cache.Stats().blocks.gpu, HasTwoGpus() && round == 0 ? 12 : 0);
      ASSERT_OK(cache.Evict(Tier::kGpu));
    }
    EXPECT_GT(cache.Stats().tokens.cpu, 0);
  }
}

// Spare work runs layer by layer, without candidates, over loaded pages and computed ones.
TEST_P(ModelContract, APrefetchLeavesARightHit) {
  for (const OffloadCodec codec : {OffloadCodec::kNone, OffloadCodec::kInputs}) {
    Options options = TinyOptions(target().device);
    options.offload_codec = codec;
    CheckedModel model(TinyConfig(), options);
    KvCache cache = Must(KvCache::Open(options, model->kv_layout()));
    Engine engine = Must(Engine::Start(*model, &cache, options));
    std::vector<Request> users = {model.MakeRequest(16, 2), model.MakeRequest(32, 2)};
    model.Check({users[0]}, &cache);
    ASSERT_OK(cache.Flush());
    ASSERT_OK(cache.Evict(Tier::kGpu));
    std::mt19937_64 random(1);
    AppendEvents(model.weights(), 16, random, users[0]);

    for (const Request& user : users) ASSERT_OK(engine.Prefetch(user));
    while (engine.Stats().prefetches.pending > 0)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    ASSERT_OK(cache.Flush());  // A commit shows only once its event has been seen.
    EXPECT_EQ(model.Check(users, &cache), TokenCounts{.gpu = 128});
    ASSERT_OK(cache.Flush());
    ASSERT_OK(cache.Evict(Tier::kGpu));
    EXPECT_EQ(model.Check(users, &cache), TokenCounts{.cpu = 128});
    EXPECT_EQ(cache.Stats().device_errors, 0);
  }
}

TEST_P(ModelContract, BlocksOnAnotherGpuComeOverNccl) {
  if (!HasTwoGpus()) GTEST_SKIP() << "this needs two GPUs";
  const Options options = TinyOptions("cuda:0,1");
  CheckedModel model(TinyConfig(), options);
  KvCache cache = Must(KvCache::Open(options, model->kv_layout()));
  const std::vector<Request> users = WarmUsersOneByOne(model, cache);
  EXPECT_EQ(model.Check(users, &cache).computed, 0);
  EXPECT_GT(cache.Stats().peer_blocks, 0);
}

TEST_P(ModelContract, RequestsMayLackAHistoryOrCandidates) {
  const Options options = TinyOptions(target().device);
  CheckedModel model(TinyConfig(), options);
  KvCache cache = Must(KvCache::Open(options, model->kv_layout()));
  model.Check({model.MakeRequest(0, 3)});
  model.Check({model.MakeRequest(0, 3), model.MakeRequest(0, 0)}, &cache);
  Request warming = model.MakeRequest(16, 0);
  model.Check({warming}, &cache);
  ASSERT_OK(cache.Flush());
  warming.candidates = {4, 5};
  EXPECT_EQ(model.Check({warming}, &cache), TokenCounts{.gpu = 32});
}

TEST_P(ModelContract, RequestsShareAHistoryAndCandidatesComeInPieces) {
  const Options options = TinyOptions(target().device);
  CheckedModel model(TinyConfig(), options,
                     /*max_pass_bytes=*/100 * PassBudget(TinyConfig()).Bytes(1, 0));
  KvCache cache = Must(KvCache::Open(options, model->kv_layout()));
  std::vector<Request> batch(2, model.MakeRequest(17, 2));
  batch[1].candidates = model.MakeRequest(0, 50).candidates;
  model.Check(batch);
  EXPECT_EQ(model.Check(batch, &cache), (TokenCounts{.gpu = 34, .computed = 34}));
}

INSTANTIATE_TEST_SUITE_P(On, ModelContract, testing::ValuesIn(Targets()),
                         testing::PrintToStringParamName());

// The rest is about the kernels' arithmetic, for which one schedule of the streams is enough.

class GpuGoldens : public TargetTest, public testing::WithParamInterface<const char*> {};

TEST_P(GpuGoldens, MatchCachedAndUncached) {
  const std::filesystem::path carried = std::filesystem::path("models") / GetParam();
  const std::filesystem::path folder = exists(carried) ? carried : GoldenModelFolder(GetParam());
  if (!exists(folder)) GTEST_SKIP() << kGoldenModelAbsent;
  const Options options = {.device = "cuda",
                           .gpu_cache_gb = 0.01,
                           .cpu_cache_gb = 0,
                           .prefix_cache_min_tokens = 0,
                           .load_timeout_ms = 60'000,
                           .restore = Restore::kLoad};
  const Model model = Must(Model::Load(folder, options));
  KvCache cache = Must(KvCache::Open(options, model.kv_layout()));
  const Goldens goldens = ReadGoldens(folder);

  double worst = 0;
  const auto check = [&](const std::vector<Answer>& answers) {
    for (size_t i = 0; i < answers.size(); ++i) {
      ASSERT_TRUE(
          LogitsNear(answers[i].logits, goldens.logits[i], GpuTolerance(model.kv_layout().dtype)));
      for (size_t j = 0; j < goldens.logits[i].size(); ++j) {
        worst = std::max(worst, std::abs(answers[i].logits[j] - goldens.logits[i][j]));
      }
    }
  };
  // The short ones. The first pass through the cache computes every token of the long ones too.
  check(Must(model.forward_nokvcache(std::span(goldens.requests).first(5))));
  check(Must(model.forward_with_kvcache(goldens.requests, cache)));
  ASSERT_OK(cache.Flush());
  check(Must(model.forward_with_kvcache(goldens.requests, cache)));
  EXPECT_GT(cache.Stats().tokens.gpu, 0);
  std::printf("largest error in a logit of %s: %.2g\n", GetParam(), worst);
}

INSTANTIATE_TEST_SUITE_P(Models, GpuGoldens, testing::ValuesIn(kGoldenModels));

using GpuModel = TargetTest;

TEST_F(GpuModel, AnyShapeMatchesTheReference) {
  const ModelConfig shapes[] = {
      SmallModelConfig(DType::kBf16, 24, 2, 64),   SmallModelConfig(DType::kFp16, 40, 2, 128),
      SmallModelConfig(DType::kFp16, 1100, 1, 32), SmallModelConfig(DType::kFp16, 13, 3, 7),
      SmallModelConfig(DType::kBf16, 20, 1, 40),   SmallModelConfig(DType::kFp32, 9, 2, 141)};
  for (const ModelConfig& config : shapes) {
    SCOPED_TRACE(testing::Message() << "E " << config.hidden_size << ", d " << config.head_dim);
    CheckedModel model(config, TinyOptions("cuda"));
    model.Check({model.MakeRequest(35, 3), model.MakeRequest(1, 1)});
  }
}

// The last is too wide for one launch.
TEST_F(GpuModel, AnyHeadMatchesTheReference) {
  for (const std::vector<int>& sizes : {std::vector{1}, {70, 12, 5, 3}, {1600, 2}}) {
    ModelConfig config = SmallModelConfig(DType::kFp32, 140, 1, 8);
    config.num_layers = 1;
    config.head_sizes = sizes;
    config.head_activation = sizes.size() > 2 ? Activation::kGelu : Activation::kRelu;
    CheckedModel model(config, TinyOptions("cuda"));
    model.Check({model.MakeRequest(2, 35), model.MakeRequest(1, 1)});
  }
}

TEST_F(GpuModel, ABiasedProjectionMayHaveNoResidual) {
  ModelConfig config = TinyConfig();
  config.format = 2;
  config.residual = false;
  CheckedModel model(config, TinyOptions("cuda"));
  model.Check({model.MakeRequest(9, 3)});
}

TEST_F(GpuModel, ManyCandidatesAndALongHistoryMatchTheReference) {
  CheckedModel model(TinyConfig(), TinyOptions("cuda"));
  model.Check({model.MakeRequest(150, 70), model.MakeRequest(32, 64)});
}

TEST_F(GpuModel, EachVariantMatchesFloat64) {
  for (const Variant& variant : Variants()) {
    for (const DType dtype : {DType::kFp16, DType::kFp32}) {
      SCOPED_TRACE(testing::Message() << variant << ", type " << static_cast<int>(dtype));
      const Options options = TinyOptions("cuda");
      CheckedModel model(variant.Of(SmallModelConfig(dtype, 16, 2, 32)), options);
      KvCache cache = Must(KvCache::Open(options, model->kv_layout()));
      const std::vector<Request> batch = {model.MakeRequest(41, 3), model.MakeRequest(2, 2)};
      model.Check(batch, &cache);
      ASSERT_OK(cache.Flush());
      ASSERT_OK(cache.Evict(Tier::kGpu));
      EXPECT_GT(model.Check(batch, &cache).cpu, 0);
    }
  }
}

TEST_F(GpuModel, AStackGivesTheCpusStates) {
  ModelConfig config = StackConfig(TinyConfig());
  config.normalize_state = false;
  std::vector<float> vectors(size_t{20} * config.hidden_size);
  std::mt19937_64 random;
  for (float& value : vectors) value = std::normal_distribution<float>()(random);
  const std::vector<StackRequest> batch = {
      {.history = {vectors.data(), 20}},
      {.history = {vectors.data(), 9}, .candidates = {vectors.data(), 3}}};
  const auto run = [&](const char* device) {
    const Stack stack = Must(MakeStack(Must(RandomWeights(config, 1)), TinyOptions(device)));
    return Must(stack.Forward(batch, nullptr));
  };
  const std::vector<StackAnswer> gpu = run("cuda");
  const std::vector<StackAnswer> cpu = run("cpu");
  for (size_t i = 0; i < batch.size(); ++i)
    EXPECT_TRUE(StatesNear(gpu[i].states, cpu[i].states, 0.02));
}

TEST_F(GpuModel, TablesOnTheHostGiveTheSameLogits) {
  ModelConfig config = SmallModelConfig(DType::kBf16, 12, 1, 32);
  config.context_tables = {"region"};
  const Weights weights = Must(RandomWeights(config, 1));
  std::mt19937_64 random;
  const Request request = RandomRequest(weights, 20, 5, random);
  const auto logits = [&](std::optional<size_t> budget) {
    const auto backend = Must(cuda::OpenBackend(weights, 0, {.table_budget_bytes = budget}));
    Answer answer;
    EXPECT_OK(ForwardUncached(weights, *backend, {&request, 1}, {&answer, 1}));
    return answer.logits;
  };
  const std::vector<float> resident = logits(std::nullopt);
  EXPECT_THAT(TakeNotes(), Not(HasSubstr("stays in host memory")));
  EXPECT_TRUE(LogitsIdentical(logits(10'000), resident));  // All but the items fit.
  EXPECT_THAT(TakeNotes(), HasSubstr("stays in host memory"));
  EXPECT_TRUE(LogitsIdentical(logits(0), resident));
}

TEST_F(GpuModel, AnAbandonedPassDoesNotSeeTheNextPlan) {
  BarePass pass;
  const Request first = pass.MakeRequest(2);
  const Request second = pass.MakeRequest(2);
  pass.Abandon(first, 0);
  pass.Abandon(second, 1);
  pass.Check(first, /*computes=*/false, 0);
}

TEST_F(GpuModel, AModelTooWideIsRefusedWithTheRemedy) {
  Weights weights;
  weights.config = SmallModelConfig(DType::kBf16, 8193, 1, 32);
  EXPECT_TRUE(Fails(cuda::OpenBackend(weights, 0, {}), StatusCode::kInvalidArgument, "cpu"));
}

}  // namespace
}  // namespace reckv
