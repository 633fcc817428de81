// What a pass asks of a simulated GPU: its memory, its graphs and its waits.
#include <cuda_runtime.h>

#include <numeric>
#include <set>
#include <thread>

#include "device/cuda/api.h"
#include "hstu/backend/cuda/cuda_backend.h"
#include "tests/cuda/bare_pass.h"
#include "tests/cuda/models.h"
#include "tests/cuda/sim/simulator.h"
#include "tests/cuda/targets.h"
#include "tests/support/bare_forward.h"

namespace reckv {
namespace {

using Workspaces = TargetTest;

size_t UsedMib() {
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  EXPECT_EQ(cudaMemGetInfo(&free_bytes, &total_bytes), cudaSuccess);
  return (total_bytes - free_bytes) / kMiB;
}

TEST_F(Workspaces, ASteadyHitIsTwoGraphsWithNoAllocationOrDeviceWideWait) {
  for (const bool graphs : {true, false}) {
    Options options = TinyOptions("cuda");
    options.cuda_graphs = graphs;
    CheckedModel model(TinyConfig(), options);
    KvCache cache = Must(KvCache::Open(options, model->kv_layout()));
    const std::vector<Request> users = WarmUsersOneByOne(model, cache);
    for (int i = 0; i < 2; ++i) model.Check({users[i]}, &cache);

    const sim::Counters before = sim::ReadCounters();
    EXPECT_EQ(model.Check({users[2]}, &cache).gpu, 32);
    const sim::Counters hit = sim::ReadCounters();
    EXPECT_EQ(hit.graph_launches - before.graph_launches, graphs ? 2 : 0);
    // The inputs; then six for each layer, two more for the last, and the head.
    EXPECT_EQ(hit.kernel_launches - before.kernel_launches, graphs ? 1 : 1 + 15);

    ASSERT_OK(cache.Evict(Tier::kGpu));
    EXPECT_EQ(model.Check({users[3]}, &cache).cpu, 32);
    const sim::Counters after = sim::ReadCounters();
    EXPECT_EQ(after.allocations, before.allocations);
    EXPECT_EQ(after.device_synchronizations, before.device_synchronizations);
  }
}

// Misses, hits from both tiers, batches and uncached passes, of ever new shapes.
TEST_F(Workspaces, FromItsFirstRequestAMixedLoadAllocatesFreesAndRecordsNothing) {
  for (const OffloadCodec codec : {OffloadCodec::kNone, OffloadCodec::kInputs}) {
    Options options = TinyOptions("cuda", /*gpu_blocks=*/24);
    options.offload_codec = codec;
    options.max_batch_tokens = 512;
    CheckedModel model(TinyConfig(), options);
    KvCache cache = Must(KvCache::Open(options, model->kv_layout()));
    const sim::Counters opened = sim::ReadCounters();

    std::vector<std::jthread> callers;
    for (int caller = 0; caller < 3; ++caller) {
      callers.emplace_back([&, caller] {
        std::mt19937_64 random(caller);
        const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
        std::vector<Request> users(3);
        for (Request& user : users) user = RandomRequest(model.weights(), below(40), 1, random);
        for (int turn = 0; turn < 12; ++turn) {
          std::ranges::shuffle(users, random);
          AppendEvents(model.weights(), below(5), random, users[0]);
          users[0].candidates = RandomRequest(model.weights(), 0, below(50), random).candidates;
          model.Check({users.begin(), users.begin() + 1 + below(2)},
                      turn % 4 < 3 ? &cache : nullptr);
          if (turn % 5 == 4) {
            EXPECT_OK(cache.Evict(Tier::kGpu));
          }
        }
      });
    }
    callers.clear();

    const sim::Counters after = sim::ReadCounters();
    for (const auto counter :
         {&sim::Counters::allocations, &sim::Counters::frees, &sim::Counters::captures,
          &sim::Counters::heuristics, &sim::Counters::device_synchronizations}) {
      EXPECT_EQ(after.*counter, opened.*counter);
    }
    EXPECT_GE(after.graph_launches - opened.graph_launches, 36);
    EXPECT_GT(cache.Stats().tokens.gpu, 0);
    EXPECT_GT(cache.Stats().tokens.cpu, 0);
  }
}

TEST_F(Workspaces, NeitherManyReservedPassesNorABurstTakesMuchOfTheGpu) {
  sim::Reset({.major = 9, .minor = 0, .memory_bytes = kGiB});
  const Weights weights = Must(RandomWeights(TinyConfig(), 1));
  const auto backend =
      Must(cuda::OpenBackend(weights, 0, {.reserved_passes = 16, .reserved_rows = 160}));
  EXPECT_LE(UsedMib(), 128);
  EXPECT_THAT(TakeNotes(), testing::HasSubstr("short of memory"));
  std::vector<std::unique_ptr<Pass>> burst(20);
  for (std::unique_ptr<Pass>& pass : burst) pass = Must(backend->StartPass());
  EXPECT_LE(UsedMib(), 128);
}

TEST_F(Workspaces, GraphsCountTowardTheBudgetAndTheSmallestComeFirst) {
  sim::Reset({.memory_bytes = 256 * kMiB, .graph_bytes = kMiB});
  Options options = TinyOptions("cuda");
  options.cuda_passes = 1;
  options.max_batch_tokens = 2048;
  CheckedModel model(TinyConfig(), options);
  EXPECT_LE(UsedMib(), 256 / 8 + 4);  // The last bucket's four graphs may go over.
  EXPECT_THAT(TakeNotes(), testing::HasSubstr("will use no graphs"));
  const int64_t replays = sim::ReadCounters().graph_launches;
  model.Check({model.MakeRequest(10, 3)});
  EXPECT_EQ(sim::ReadCounters().graph_launches - replays, 2);
  model.Check({model.MakeRequest(150, 3)});
}

TEST_F(Workspaces, EachTakesTheAlgorithmThatWasFastestAtLoad) {
  sim::Reset({.algorithm_ms = {8, 4, 2, 16}});
  const Weights weights = Must(RandomWeights(TinyConfig(), 1));
  const auto backend =
      Must(cuda::OpenBackend(weights, 0, {.reserved_passes = 2, .reserved_rows = 32}));
  std::mt19937_64 random;
  const Request request = RandomRequest(weights, 8, 2, random);
  std::vector<std::unique_ptr<Pass>> taken;
  for (int workspace = 0; workspace < 2; ++workspace) {
    const float before_ms = sim::ReadCounters().product_ms;
    Answer answer;
    ASSERT_OK(ForwardUncached(weights, *backend, {&request, 1}, {&answer, 1}));
    EXPECT_TRUE(LogitsNear(answer.logits, ReferenceOutputs(weights, request), 0.01));
    EXPECT_EQ(sim::ReadCounters().product_ms - before_ms, 5 * 2);
    taken.push_back(Must(backend->StartPass()));
  }
}

TEST_F(Workspaces, EachGpuIsLoadedByItsOwnThread) {
  std::set<std::thread::id> launchers;
  sim::SubstituteKernels([&](const sim::KernelLaunch&) -> std::function<void()> {
    launchers.insert(std::this_thread::get_id());
    return nullptr;
  });
  const CheckedModel model(TinyConfig(), TinyOptions("cuda:0,1"));
  sim::SubstituteKernels(nullptr);
  EXPECT_EQ(launchers.size(), 2);
}

TEST_F(Workspaces, ABatchIsHashedInOneLaunchAsItsMatricesAreAlone) {
  const Weights weights = Must(RandomWeights(StackConfig(TinyConfig()), 1));
  const auto backend = Must(cuda::OpenBackend(weights, 0, {}));
  std::vector<float> values(size_t{3} * weights.config.hidden_size);
  std::iota(values.begin(), values.end(), 0);
  const cuda::OwnedStream stream = Must(cuda::MakeStream(0));
  const auto rows = Must(cuda::CopyToDevice(0, std::as_bytes(std::span(values)), stream.get()));
  const Vectors batch[] = {{rows.get(), 3}, {rows.get(), 0}, {rows.get(), 2, DType::kBf16}};
  std::vector<uint64_t> alone;
  for (const Vectors& matrix : batch)
    std::ranges::copy(Must(backend->HashRows({&matrix, 1}, stream.get())), back_inserter(alone));
  EXPECT_EQ(std::set(alone.begin(), alone.end()).size(), 5);

  const int64_t launches = sim::ReadCounters().kernel_launches;
  EXPECT_EQ(Must(backend->HashRows(batch, stream.get())), alone);
  EXPECT_EQ(sim::ReadCounters().kernel_launches - launches, 1);
}

// The benchmark model's depth and head, under the default options.
TEST_F(Workspaces, EightLayersTakeFewGraphsAndLaunches) {
  sim::Reset({.memory_bytes = 4 * kGiB});
  ModelConfig config = TinyConfig();
  config.num_layers = 8;
  config.head_sizes = {128, 10, 1};
  for (const int format : {1, 2}) {  // The second has a bias after each projection.
    config.format = format;
    const sim::Counters before = sim::ReadCounters();
    const CheckedModel recorded(config, {.device = "cuda"});
    EXPECT_EQ(sim::ReadCounters().captures - before.captures, 672);

    CheckedModel model(config, {.device = "cuda", .cuda_graphs = false});
    const int64_t launches = sim::ReadCounters().kernel_launches;
    model.Check({model.MakeRequest(4, 3)});
    EXPECT_EQ(sim::ReadCounters().kernel_launches - launches, 52);
  }
}

TEST_F(Workspaces, LayersWithAndWithoutBiasesBothGetTheirKernel) {
  ModelConfig config = SmallModelConfig(DType::kFp16, 16, 1, 128);
  config.format = 2;
  for (const int plain_layer : {0, 1}) {
    sim::Reset({});
    Weights weights = Must(RandomWeights(config, 1));
    ASSERT_NE(weights.layers[plain_layer].position_bias.data, nullptr);
    weights.layers[plain_layer].position_bias = {};
    std::mt19937_64 random;
    const Request request = RandomRequest(weights, 8, 2, random);
    const Model model = Must(MakeModel(weights, TinyOptions("cuda")));
    EXPECT_TRUE(LogitsNear(Must(model.forward_nokvcache({&request, 1}))[0].logits,
                           ReferenceOutputs(weights, request), 0.01));
  }
}

TEST_F(Workspaces, APassBeyondTheLimitsCostsTheOthersNoGraph) {
  CheckedModel model(TinyConfig(), TinyOptions("cuda"));
  const int64_t captures = sim::ReadCounters().captures;
  model.Check({model.MakeRequest(150, 3)});
  const int64_t replays = sim::ReadCounters().graph_launches;
  model.Check({model.MakeRequest(10, 3)});
  EXPECT_GT(sim::ReadCounters().graph_launches, replays);
  EXPECT_EQ(sim::ReadCounters().captures, captures);
}

TEST_F(Workspaces, ABufferGrowsOnlyAfterAnAbandonedPassHasLeftIt) {
  sim::Reset({.frees_wait = false});
  BarePass pass;
  const Request small = pass.MakeRequest(2);
  const Request large = pass.MakeRequest(200);
  pass.Abandon(small, 0);
  pass.Check(large, /*computes=*/true, 1);
  pass.Check(small, /*computes=*/false, 0);
}

TEST_F(Workspaces, AGraphIsNotReplayedOverAnotherCachesPool) {
  const Options options = TinyOptions("cuda");
  CheckedModel model(TinyConfig(), options);
  KvCache first = Must(KvCache::Open(options, model->kv_layout()));
  KvCache second = Must(KvCache::Open(options, model->kv_layout()));
  const std::vector<Request> of_first = WarmUsersOneByOne(model, first);
  const std::vector<Request> of_second = WarmUsersOneByOne(model, second);
  for (size_t i = 0; i < of_first.size(); ++i) {
    EXPECT_EQ(model.Check({of_first[i]}, &first).gpu, 32);
    EXPECT_EQ(model.Check({of_second[i]}, &second).gpu, 32);
  }
}

TEST_F(Workspaces, ABatchThatDoesNotFitFailsCleanlyAndSmallerOnesStillRun) {
  sim::Reset({.memory_bytes = 2 * kMiB});
  CheckedModel model(TinyConfig(), TinyOptions("cuda"));
  const Request huge = model.MakeRequest(1000, 1000);
  EXPECT_TRUE(
      Fails(model->forward_nokvcache({&huge, 1}), StatusCode::kResourceExhausted, "GiB free"));
  model.Check({model.MakeRequest(20, 3)});
}

TEST_F(Workspaces, AnIdleWorkspaceGivesBackItsMemoryAndStillWorks) {
  const Weights weights = Must(RandomWeights(TinyConfig(), 1));
  std::mt19937_64 random;
  const Request request = RandomRequest(weights, 8, 2, random);
  const WorkspaceLimits limits = {.stale_bytes = 0, .min_keep = std::chrono::milliseconds(5)};
  const auto backend = Must(cuda::OpenBackend(weights, 0, {.graphs = false, .workspaces = limits}));
  for (int round = 0; round < 2; ++round) {
    int64_t resources = 0;
    {
      PassPlan plan;
      const std::unique_ptr<Pass> pass = Must(backend->StartPass());
      const PagePool pool = Must(pass->ScratchPool(1, 16, 1));
      const int32_t page = 0;
      EXPECT_TRUE(
          LogitsNear(Must(ForwardInPages(weights, request, {0, 16}, {&page, 1}, pool, *pass, plan)),
                     ReferenceOutputs(weights, request), 0.01));
      resources = sim::ReadCounters().live_resources;
    }
    constexpr int kBuffers = 5;
    const auto freed = [&] { return resources - sim::ReadCounters().live_resources; };
    for (int tries = 0; tries < 30'000 && freed() < kBuffers; ++tries) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    ASSERT_EQ(freed(), kBuffers);
  }
}

}  // namespace
}  // namespace reckv
