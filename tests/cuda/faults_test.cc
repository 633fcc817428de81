// What only a simulated GPU can show: absent parts, and calls that fail.
#include <cuda_runtime.h>

#include "device/cuda/api.h"
#include "device/device_choice.h"
#include "hstu/backend/cuda/cuda_backend.h"
#include "hstu/input/gather_rows.h"
#include "hstu/weights/files/model_files.h"
#include "tests/cuda/devices.h"
#include "tests/cuda/models.h"
#include "tests/cuda/sim/simulator.h"
#include "tests/cuda/targets.h"
#include "tests/support/bare_forward.h"
#include "tests/support/temp_folder.h"

namespace reckv {
namespace {

using testing::HasSubstr;
using SimulatedGpu = TargetTest;

TEST_F(SimulatedGpu, AutoSaysWhyItTookTheCpuAndCudaIsRefused) {
  const std::pair<sim::Setup, const char*> machines[] = {
      {{.driver_version = 0}, "no NVIDIA driver"},
      {{.driver_version = 12040}, "supports CUDA 12.4"},
      {{.gpus = 0}, "shows no GPU"},
      {{.major = 7, .minor = 5}, "compute capability 7.5"},
      {{.loads_kernels = false}, "cannot run this build's kernels"},
      {{.has_cublas = false}, "libcublasLt.so.13 cannot be loaded"}};
  for (const auto& [setup, reason] : machines) {
    sim::Reset(setup);
    EXPECT_TRUE(Must(ChooseDevice("auto")).is_cpu());
    EXPECT_THAT(TakeNotes(), HasSubstr(reason));
    EXPECT_TRUE(Fails(ChooseDevice("cuda"), StatusCode::kInvalidArgument, reason));
  }
  sim::Reset({});
  EXPECT_EQ(Must(ChooseDevice("auto")).name(), "cuda:0");
  EXPECT_TRUE(Fails(ChooseDevice("cuda:0,2"), StatusCode::kInvalidArgument, "no GPU 2"));
}

TEST_F(SimulatedGpu, UsingOneGpuLeavesTheOtherAndTheCallersChoiceAlone) {
  sim::Reset({});
  const Options options = TinyOptions("cuda:1");
  const auto serve = [&] {
    CheckedModel model(TinyConfig(), options);
    KvCache cache = Must(KvCache::Open(options, model->kv_layout()));
    WarmUsersOneByOne(model, cache);
  };
  serve();
  EXPECT_FALSE(sim::HasContext(0));

  ASSERT_EQ(cudaSetDevice(0), cudaSuccess);
  serve();
  int current = -1;
  ASSERT_EQ(cudaGetDevice(&current), cudaSuccess);
  EXPECT_EQ(current, 0);
}

TEST_F(SimulatedGpu, AFusedKernelThatFailsItsCheckIsReplaced) {
  for (const sim::Setup& setup :
       {sim::Setup{.wrong_mma = true}, sim::Setup{.shared_bytes_per_block = 1024}}) {
    sim::Reset(setup);
    CheckedModel model(TinyConfig(), TinyOptions("cuda"));
    EXPECT_THAT(TakeWarnings(), HasSubstr("using the simple one"));
    model.Check({model.MakeRequest(20, 3)});
  }
}

TEST_F(SimulatedGpu, AnUploadIsOneBatchOrElseMergedCopies) {
  for (const bool batches : {true, false}) {
    sim::Reset({.has_batch_copies = batches});
    CopyBench bench(Must(cuda::OpenGpus({{0}}, kSmallPool)));
    ASSERT_OK(Await(bench.device().Upload(bench.Whole(bench.source()))));
    EXPECT_EQ(sim::ReadCounters().batch_copies, batches ? 1 : 0);
    EXPECT_EQ(sim::ReadCounters().single_copies, batches ? 0 : 2);  // One for each pinned range.
  }
}

// The host holds 8 blocks, each with its layers together, in two pinned ranges. So does the sink.
TEST_F(SimulatedGpu, BlocksMoveInStridedCopiesWithinTheLimitsOnPitchAndRanges) {
  struct Case {
    sim::Setup setup;
    int layers;
    int page_step;
    int64_t strided_copies;
  };
  for (const auto& [setup, layers, page_step, strided_copies] : {
           Case{{}, 3, 1, 6},  // Each layer of each range.
           Case{{.has_batch_copies = false}, 3, 1, 6},
           Case{{.uses_host_pointers = false}, 3, 1, 6},
           Case{{}, 6, 1, 8},                        // Each block,
           Case{{.max_pitch = 6 * 4096}, 6, 1, 12},  // unless the pool's layers are too far apart.
           Case{{}, 3, 7, 8},                        // No pitch is negative.
           Case{{.max_pitch = 4096}, 3, 1, 0},
       }) {
    sim::Reset(setup);
    PoolShape shape = kSmallPool;
    shape.layout.num_layers = layers;
    CopyBench bench(Must(cuda::OpenGpus({{0}}, shape)), shape);
    const auto blocks_in = [&, step = page_step](std::span<std::byte> host) {
      std::vector<HostCopy> copies;
      for (int i = 0; i < shape.pages * shape.layout.num_layers; ++i) {
        copies.push_back({i / shape.layout.num_layers * step % shape.pages,
                          i % shape.layout.num_layers, &host[i * shape.page_layer_bytes()]});
      }
      return copies;
    };
    ASSERT_OK(Await(bench.device().Upload(blocks_in(bench.source()))));
    EXPECT_EQ(sim::ReadCounters().strided_copies, strided_copies);
    // One layer at a time, so that a mistake in the upload is not undone by its twin.
    for (const HostCopy& copy : blocks_in(bench.sink()))
      ASSERT_OK(Await(bench.device().Download({&copy, 1})));
    EXPECT_TRUE(bench.SinkEqualsSource());
    std::ranges::fill(bench.sink(), std::byte{0});
    ASSERT_OK(Await(bench.device().Download(blocks_in(bench.sink()))));
    EXPECT_EQ(sim::ReadCounters().strided_copies, 2 * strided_copies);
    EXPECT_TRUE(bench.SinkEqualsSource());
  }
}

TEST_F(SimulatedGpu, UnderWsl2HostCopiesAreNotBatched) {
  sim::Reset({.uses_host_pointers = false});
  CopyBench bench(Must(cuda::OpenGpus({{0, 1}}, kSmallPool)));
  ASSERT_OK(Await(bench.device(0).Upload(bench.Whole(bench.source()))));
  ASSERT_OK(Await(bench.device(1).CopyFromPeer(bench.device(0), bench.Across(3))));
  ASSERT_OK(Await(bench.device(1).Download(bench.Whole(bench.sink(), 3))));
  EXPECT_TRUE(bench.SinkEqualsSource());
  EXPECT_GT(sim::ReadCounters().batch_copies, 0);
}

TEST_F(SimulatedGpu, AFailedQueryEndsAFenceOnlyIfTheContextIsLost) {
  sim::Reset({});
  CopyBench bench(Must(cuda::OpenGpus({{0}}, kSmallPool)));
  ASSERT_OK(Await(bench.device().Upload(bench.Whole(bench.source()))));
  const FencePtr fence = Must(bench.device().Download(bench.Whole(bench.sink())));
  sim::FailCall(0);
  EXPECT_FALSE(Must(fence->Reached()));
  EXPECT_THAT(TakeWarnings(), HasSubstr("cudaEventQuery"));
  ASSERT_OK(Await(fence));
  EXPECT_TRUE(bench.SinkEqualsSource());

  const FencePtr doomed = Must(bench.device().Download(bench.Whole(bench.sink())));
  sim::LoseContexts();
  EXPECT_FALSE(doomed->Reached().ok());
  sim::LoseContexts(false);
}

TEST_F(SimulatedGpu, AFailedUploadLeavesNothingRunning) {
  sim::Reset({.has_batch_copies = false});
  CopyBench bench(Must(cuda::OpenGpus({{0}}, kSmallPool)));
  sim::FailCall(2);  // After the refused batch and the first of two copies.
  ASSERT_TRUE(Fails(bench.device().Upload(bench.Whole(bench.source())), StatusCode::kUnavailable,
                    "cudaMemcpyAsync"));
  ASSERT_OK(Await(bench.device().Download(bench.Whole(bench.sink()))));
  EXPECT_TRUE(std::ranges::equal(bench.sink().first(64), bench.source().first(64)));
}

TEST_F(SimulatedGpu, TablesInTheFileAreUploadedOrGatheredUntilItIsCut) {
  const TempFolder folder;
  std::filesystem::copy(RECKV_TEST_DATA_DIR "/models/items-only", folder.path());
  const Weights in_memory = Must(LoadWeights(RECKV_TEST_DATA_DIR "/models/items-only"));
  const Weights weights = Must(LoadWeights(folder.path(), /*max_copied_table_bytes=*/0));
  std::mt19937_64 random;
  const Request request = RandomRequest(weights, 4, 2, random);
  const std::unique_ptr<Backend> backends[] = {
      Must(cuda::OpenBackend(weights, 0, {})),
      Must(cuda::OpenBackend(weights, 0, {.table_budget_bytes = 0}))};
  Answer answer;
  for (const auto& backend : backends) {
    ASSERT_OK(ForwardUncached(weights, *backend, {&request, 1}, {&answer, 1}));
    EXPECT_TRUE(LogitsNear(answer.logits, ReferenceOutputs(in_memory, request), 0.01));
  }

  folder.Write("model.safetensors", "");
  const auto refused = [](const auto& outcome) {
    return Fails(outcome, StatusCode::kUnavailable, "model.safetensors: was overwritten");
  };
  for (const auto& backend : backends) {
    EXPECT_TRUE(refused(ForwardUncached(weights, *backend, {&request, 1}, {&answer, 1})));
  }
  EXPECT_TRUE(refused(cuda::OpenBackend(weights, 0, {})));
}

TEST_F(SimulatedGpu, RowsGatheredForOneGpuGiveTheSameLogitsOnAny) {
  const Weights weights =
      Must(LoadWeights(RECKV_TEST_DATA_DIR "/models/context", /*max_copied_table_bytes=*/0));
  const auto roomy = Must(cuda::OpenBackend(weights, 0, {}));
  const auto full = Must(cuda::OpenBackend(weights, 0, {.table_budget_bytes = 0}));
  EXPECT_FALSE(ReadsRowsFromFile(weights, *roomy));
  EXPECT_TRUE(ReadsRowsFromFile(weights, *full));
  std::mt19937_64 random;
  const Request request = RandomRequest(weights, 4, 2, random);
  Answer plain;
  ASSERT_OK(ForwardUncached(weights, *full, {&request, 1}, {&plain, 1}));

  PreparedRequest prepared = TrustIds(weights.config, request);
  const TokenRange some = {1, 6};
  ASSERT_OK(GatherRows(weights, *roomy, {&some, 1}, prepared));
  EXPECT_TRUE(prepared.gathered.rows.empty());
  ASSERT_OK(GatherRows(weights, *full, {&some, 1}, prepared));
  EXPECT_FALSE(prepared.gathered.rows.empty());
  for (Backend* const backend : {full.get(), roomy.get()}) {
    prepared.outputs.clear();
    ASSERT_OK(Runner(weights, {backend}).RunUncached({&prepared, 1}));
    EXPECT_TRUE(LogitsIdentical(prepared.outputs, plain.logits));
  }
}

// Fails each call of an open and three passes in turn. Whatever follows a failure must work.
TEST_F(SimulatedGpu, NoFailedCallGoesUnnoticed) {
  ModelConfig config = SmallModelConfig(DType::kFp32, 4, 1, 4);
  config.num_layers = 1;
  config.head_sizes = {1};
  const Weights weights = Must(RandomWeights(config, 1));
  std::mt19937_64 random;
  const Request request = RandomRequest(weights, 2, 1, random);
  const std::vector<double> expected = ReferenceOutputs(weights, request);
  const auto serve = [&]() -> Status {
    const Result<std::unique_ptr<Backend>> backend =
        cuda::OpenBackend(weights, 0, {.reserved_passes = 1, .reserved_rows = 16});
    if (!backend.ok()) return backend.status();
    Status first_failure;
    for (int pass = 0; pass < 3; ++pass) {
      Answer answer;
      const Status status = ForwardUncached(weights, **backend, {&request, 1}, {&answer, 1});
      EXPECT_TRUE(status.ok() ? LogitsNear(answer.logits, expected, 2e-4) : IsOk(first_failure));
      if (!status.ok()) first_failure = status;
    }
    return first_failure;
  };
  sim::Reset({});
  ASSERT_OK(serve());
  const int64_t calls = sim::ReadCounters().calls;
  const int64_t captures = sim::ReadCounters().captures;
  int survived = 0;
  for (int64_t call = 0; call < calls; ++call) {
    SCOPED_TRACE(call);
    sim::FailCall(call);
    const int64_t captures_before = sim::ReadCounters().captures;
    const Status status = serve();
    const bool recorded_again = sim::ReadCounters().captures - captures_before > captures;
    if (status.ok() && TakeWarnings().empty() && !recorded_again) ++survived;
    ASSERT_EQ(sim::ReadCounters().live_resources, 0);
    sim::FailCall(-1);
  }
  TakeWarnings();
  EXPECT_EQ(survived, 0);
}

}  // namespace
}  // namespace reckv
