// The public Model over the real cache: goldens, and the promise that a hit is never wrong.
#include "tests/hstu/model_test.h"

#include <fstream>

#include "hstu/input/id_request.h"
#include "runtime/cache_core.h"
#include "storage/ssd/ssd_format.h"
#include "tests/support/fake_machine.h"
#include "tests/support/hstu_goldens.h"
#include "tests/support/hstu_models.h"
#include "tests/support/status.h"
#include "tests/support/temp_folder.h"

namespace reckv {
namespace {

TEST_F(ModelTest, EachTierGivesTheSameLogitsAroundPageEdges) {
  Options options = SsdOptions();
  options.page_size = 5;  // Histories have an odd number of tokens; with this they meet every edge.
  KvCache cache = Open(options);
  for (const int events : {0, 1, 2, 4, 5, 7, 64}) {
    const Request request = NewRequest(events);
    const uint64_t tail = HistoryTokens(request) % options.page_size;
    const uint64_t paged = HistoryTokens(request) - tail;
    EXPECT_EQ(Score({request}, cache), TokenCounts{.computed = paged + tail});
    EXPECT_EQ(Score({request}, cache), (TokenCounts{.gpu = paged, .computed = tail}));
    ASSERT_OK(cache.Flush());
    ASSERT_OK(cache.Evict(Tier::kGpu));
    EXPECT_EQ(Score({request}, cache), (TokenCounts{.cpu = paged, .computed = tail}));
    PushToSsd(cache);
    EXPECT_EQ(Score({request}, cache), (TokenCounts{.ssd = paged, .computed = tail}));
  }
}

TEST_F(ModelTest, ThrashingTiersNeverChangeALogit) {
  for (const int page_size : {3, 8, 16}) {
    const TempFolder folder;
    Options options = TightOptions(page_size);
    options.ssd_cache_dir = folder.path();
    KvCache cache = Open(options);
    const TokenCounts tokens = Churn(cache, page_size, 120);
    EXPECT_GT(std::min({tokens.gpu, tokens.cpu, tokens.ssd}), 0U);
    EXPECT_GT(cache.Stats().evicted_blocks.gpu, 0U);
  }
}

TEST_F(ModelTest, ThrashingTiersNeverChangeALogitInEitherMath) {
  for (const CpuMath math : {CpuMath::kFp32, CpuMath::kInt16}) {
    const TempFolder folder;
    Options options = TightOptions(kPageSize);
    options.ssd_cache_dir = folder.path();
    options.cpu_math = math;
    model_ = MakeModel(1, options);
    options.threads = 1;
    twin_ = MakeModel(1, options);
    EXPECT_EQ(model_.cpu_math(), math == CpuMath::kInt16 ? "int16" : "fp32");
    KvCache cache = Open(options);
    EXPECT_GT(Churn(cache, /*seed=*/5, /*rounds=*/60).ssd, 0U);
  }
}

TEST_F(ModelTest, IdenticalHistoriesInABatchAreComputedOnce) {
  // The pool could not hold the history twice.
  Options options = TightOptions(kPageSize);
  options.share_prefixes = true;
  KvCache cache = Open(options);
  std::vector<Request> batch(12, NewRequest(70, 0));
  for (size_t i = 1; i < batch.size(); ++i) batch[i].candidates = NewRequest(0, 5).candidates;
  batch[3] = NewRequest(2);
  ++batch[7].user;
  const TokenCounts expected = {.gpu = uint64_t{10} * 141, .computed = 141 + 5};
  EXPECT_EQ(Score(batch, cache), expected);
  EXPECT_EQ(cache.Stats().tokens, expected);
  EXPECT_EQ(cache.Stats().requests, batch.size());

  const std::vector<Answer> together = Must(model_.forward_nokvcache(batch));
  for (size_t i = 0; i < batch.size(); ++i) {
    EXPECT_TRUE(LogitsIdentical(together[i].logits,
                                Must(twin_.forward_nokvcache({&batch[i], 1}))[0].logits));
  }
}

TEST_F(ModelTest, CandidatesComeInPiecesAndDoNotCountAgainstMaxSeqLen) {
  ModelConfig config = TestConfig();
  config.max_seq_len = 41;
  const Model model = Must(MakeModel(Must(RandomWeights(config, 1)), CpuOptions(),
                                     100 * PassBudget(config).Bytes(1, 0)));
  KvCache cache = Open(SsdOptions());
  const Request request = NewRequest(20, 500);
  const std::vector<float> whole = Must(twin_.forward_nokvcache({&request, 1}))[0].logits;
  EXPECT_TRUE(LogitsIdentical(Must(model.forward_nokvcache({&request, 1}))[0].logits, whole));
  for (const uint64_t computed : {41, 1}) {
    const Answer answer = Must(model.forward_with_kvcache({&request, 1}, cache))[0];
    EXPECT_TRUE(LogitsIdentical(answer.logits, whole));
    EXPECT_EQ(answer.tokens.computed, computed);
    PushToSsd(cache);
  }
}

TEST_F(ModelTest, ThreadsShareAModelAndACache) {
  Options options = TightOptions(kPageSize);
  options.load_timeout_ms = 200;
  KvCache cache = Open(options);
  ChurnInThreads(cache, /*count=*/4, /*rounds=*/40);
  EXPECT_GT(cache.Stats().tokens.gpu, 0U);
}

TEST_F(ModelTest, UsersWithOneHistoryInABatchLearnNothingOfEachOther) {
  KvCache cache = Open(CpuOptions());
  std::vector<Request> batch(2, NewRequest(16));
  ++batch[1].user;
  EXPECT_EQ(Score(batch, cache), (TokenCounts{.computed = 2 * 33}));
  ASSERT_OK(cache.Forget(batch[0].user));
  EXPECT_EQ(Score({batch[1]}, cache), (TokenCounts{.gpu = 32, .computed = 1}));
}

TEST_F(ModelTest, HolesAreRecomputed) {
  Options options = CpuOptions();
  options.share_prefixes = true;
  KvCache cache = Open(options);
  // One history grows by two blocks at a time, under two owners in turn.
  Request request = NewRequest(0);
  for (int turn = 0; turn < 6; ++turn) {
    request.user = turn % 2;
    AppendEvents(weights_, kPageSize, random_, request);
    Score({request}, cache);
  }
  ASSERT_OK(cache.Forget(0));
  EXPECT_EQ(Score({request}, cache),
            (TokenCounts{.gpu = 6 * kPageSize, .computed = 6 * kPageSize + 1}));
}

TEST_F(ModelTest, ACorruptSsdFileCostsAReplan) {
  KvCache cache = Open(SsdOptions());
  std::vector<Request> batch = {NewRequest(50), NewRequest(31, 0)};
  Score(batch, cache);
  PushToSsd(cache);

  // Spoils about every other block, each in whichever layer the byte falls.
  const std::filesystem::path path = folder_.path() / kDataFileName;
  const std::string bytes = ReadWholeFile(path);
  std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
  int used_bytes = 0;
  for (size_t at = kFileHeaderBytes; at < bytes.size(); ++at) {
    if (bytes[at] == 0 || ++used_bytes % 7001 != 0) continue;
    file.seekp(static_cast<std::streamoff>(at)).put(static_cast<char>(bytes[at] ^ 0x40));
  }
  file.close();

  Score(batch, cache);
  EXPECT_GT(cache.Stats().corrupt_blocks, 0U);
  EXPECT_GT(cache.Stats().replans, 0U);
  EXPECT_EQ(Score(batch, cache).computed, 101U % kPageSize + 63 % kPageSize);
}

TEST_F(ModelTest, RecomputingByChoiceNeverChangesALogit) {
  Options options = TightOptions(kPageSize);
  options.restore = Restore::kAuto;
  options.ssd_read_mb_per_s = 20;
  KvCache cache = Open(options);
  Churn(cache, /*seed=*/1, /*rounds=*/60);
  EXPECT_GT(cache.Stats().blocks_recomputed_by_choice, 0);
}

TEST_F(ModelTest, ACappedHistoryLosesWholeStridesOnBothPaths) {
  Options options = CpuOptions();
  options.max_history_len = 256;
  ModelConfig config = TestConfig();
  config.max_seq_len = 1 + 2 * 256;
  const Model capped = Must(MakeModel(weights_, options));
  KvCache cache = Must(KvCache::Open(options, capped.kv_layout()));
  Request request = NewRequest(255);
  for (int events = 256; events <= 256 + 65; ++events) {
    AppendEvents(weights_, 1, random_, request);
    const int dropped = events == 256 ? 0 : events <= 288 ? 32 : events <= 320 ? 64 : 96;
    Request kept = request;
    kept.items.erase(kept.items.begin(), kept.items.begin() + dropped);
    kept.actions.erase(kept.actions.begin(), kept.actions.begin() + dropped);
    const std::vector<float> wanted = Must(twin_.forward_nokvcache({&kept, 1}))[0].logits;
    ASSERT_TRUE(LogitsIdentical(Must(capped.forward_nokvcache({&request, 1}))[0].logits, wanted));
    ASSERT_TRUE(
        LogitsIdentical(Must(capped.forward_with_kvcache({&request, 1}, cache))[0].logits, wanted));
  }
  EXPECT_GT(cache.Stats().tokens.gpu, 9 * cache.Stats().tokens.computed);

  // Only what is kept counts against max_seq_len.
  EXPECT_OK(MakeModel(1, options, config).forward_nokvcache({&request, 1}));
  EXPECT_TRUE(Fails(MakeModel(1, CpuOptions(), config).forward_nokvcache({&request, 1}), kInvalid,
                    "max_history_len"));
}

TEST_F(ModelTest, ABatchThatOutgrowsThePoolIsSplit) {
  KvCache cache = Open(TightOptions(kPageSize));
  const Request too_long = NewRequest(150);
  Score({NewRequest(70), too_long, NewRequest(70)}, cache);
  const CacheStats stats = cache.Stats();
  EXPECT_EQ(stats.uncached_requests, 1U);
  EXPECT_EQ(stats.tokens.computed, 141U + 301 + 141);
}

TEST_F(ModelTest, AFullPoolCostsARequestNoTimeout) {
  Options options = TightOptions(kPageSize);
  options.load_timeout_ms = 3'600'000;  // So that waiting for it would hang the test.
  KvCache cache = Open(options);
  const std::vector<uint64_t> tokens(cache.Stats().capacity_blocks.gpu * kPageSize);
  const History everything = {.user = 99, .tokens = tokens};
  const Step holder = Must(cache.Begin({&everything, 1}));
  Score({NewRequest(20), NewRequest(1)}, cache);
  EXPECT_EQ(cache.Stats().uncached_requests, 2U);
}

TEST_F(ModelTest, TheLaterPartOfASplitBatchDoesNotBringBackAForgottenUser) {
  // On the fake machine, so that Forget comes while the first part waits for its load.
  FakeMachine machine(/*seed=*/1);
  // The ranker reads the real clock, and this one must not lag behind it.
  machine.Run(std::chrono::steady_clock::now().time_since_epoch());
  Platform platform = machine.platform();
  platform.device_name = "cpu";
  platform.open_devices = [](const PoolShape& shape) { return OpenDevices({}, shape); };
  KvCache cache = Must(CacheCore::Open(TightOptions(kPageSize), model_.kv_layout(), platform));
  std::vector<Request> batch = {NewRequest(70), NewRequest(70)};
  batch[0].user = 1;
  batch[1].user = 2;
  Score({batch[0]}, cache);
  ASSERT_OK(cache.Evict(Tier::kGpu));
  bool forgotten = false;
  machine.while_waiting = [&] {
    if (!std::exchange(forgotten, true)) Must(cache.Forget(2));
  };
  Score(batch, cache);
  EXPECT_TRUE(forgotten);
  machine.while_waiting = nullptr;
  ASSERT_OK(cache.Flush());
  EXPECT_EQ(Score({batch[1]}, cache), TokenCounts{.computed = 141});
}

TEST_F(ModelTest, OtherWeightsNeverShareBlocks) {
  const Request request = NewRequest(20);
  const Model other = MakeModel(2);
  {
    KvCache cache = Open(SsdOptions());
    Score({request}, cache);
    ASSERT_OK(cache.Flush());
    EXPECT_TRUE(Fails(other.forward_with_kvcache({&request, 1}, cache), kInvalid, "another model"));
  }
  KvCache reopened = Must(KvCache::Open(SsdOptions(), other.kv_layout()));
  const Answer answer = Must(other.forward_with_kvcache({&request, 1}, reopened))[0];
  EXPECT_EQ(answer.tokens, TokenCounts{.computed = 41});
  EXPECT_TRUE(
      LogitsIdentical(answer.logits, Must(other.forward_nokvcache({&request, 1}))[0].logits));
}

TEST_F(ModelTest, TheVersionNamesTheTrunk) {
  const std::string& version = model_.kv_layout().model_version;
  ModelConfig config = TestConfig();
  config.max_seq_len = 77;
  EXPECT_EQ(MakeModel(1, CpuOptions(), config).kv_layout().model_version, version);
  config.scaling_seqlen += 1;
  EXPECT_NE(MakeModel(1, CpuOptions(), config).kv_layout().model_version, version);

  // Stored blocks are keyed by this value, so it must not change from release to release.
  EXPECT_EQ(Must(Model::Load(GoldenModelFolder("context"), CpuOptions())).kv_layout().model_version,
            "trunk-b7cbc72a0c77086130fd9e084a84c46f");
}

TEST_F(ModelTest, LoadingLeavesTheCachesOptionsToTheCache) {
  const std::pair<Options, const char*> kCases[] = {
      {{.device = "cpu", .gpu_cache_gb = -1}, "gpu_cache_gb is -1"},
      {{.device = "cpu", .ssd_cache_gb = 1}, "ssd_cache_dir names no folder"},
      {{.device = "cpu", .page_size = 0}, "page_size is 0"},
      {{.device = "cpu", .remote_url = "nonsense"}, "remote_url"},
      {{.device = "cpu", .transfer_threads = -1}, "transfer_threads is -1"}};
  for (const auto& [options, message] : kCases) {
    const Model model = Must(Model::Load(GoldenModelFolder("items-only"), options));
    EXPECT_TRUE(Fails(KvCache::Open(options, model.kv_layout()), kInvalid, message));
  }
}

TEST_F(ModelTest, LoadingChecksTheOptionsThatAModelUses) {
  const std::pair<Options, const char*> kCases[] = {
      {{.device = "gpu"}, "device is"},
      {{.threads = -1}, "threads is -1"},
      {{.model_version = "a\nb"}, "model_version is"},
      {{.max_history_len = -1}, "max_history_len is -1"},
      {{.history_stride = -1}, "history_stride is -1"},
      {{.max_history_len = 8, .history_stride = 9}, "at most max_history_len"}};
  for (const auto& [options, message] : kCases) {
    EXPECT_TRUE(Fails(Model::Load(GoldenModelFolder("items-only"), options), kInvalid, message));
  }
}

TEST_F(ModelTest, OneBadRequestRefusesItsBatch) {
  KvCache cache = Open(CpuOptions());
  const auto refused = [&](const Request& request, const char* message) {
    const Request batch[] = {NewRequest(20), request};
    EXPECT_TRUE(Fails(model_.forward_nokvcache(batch), kInvalid, message));
    EXPECT_TRUE(Fails(model_.forward_with_kvcache(batch, cache), kInvalid, message));
  };
  refused({0, {}, {}, {}, {1}}, "batch[1]: context has 0 ids");
  refused({0, {100}, {}, {}, {1}}, "context[0] is 100");
  refused({0, {1}, {1, 2}, {1}, {1}}, "actions has 1 ids and items has 2");
  refused({0, {1}, {1, -1}, {1, 1}, {1}}, "items[1] is -1");
  refused({0, {1}, {1}, {128}, {1}}, "actions[0] is 128");
  refused({0, {1}, {}, {}, {int64_t{1} << 32}}, "candidates[0] is 4294967296");
  refused(NewRequest(4096, 2), "8193 history tokens exceed the model's max_seq_len of 8192");
  refused({0, {1}, {}, {}, std::vector<int64_t>(kMaxCandidates + 1)}, "limit of 4194304");
  EXPECT_EQ(cache.Stats().requests, 0U);
  EXPECT_TRUE(Must(model_.forward_with_kvcache({}, cache)).empty());
}

TEST_F(ModelTest, TheDescriptionIsEnoughToBuildARequest) {
  const ModelDescription& description = model_.description();
  EXPECT_FALSE(description.retrieves || description.uses_time);
  Request request = {.context = std::vector<int64_t>(description.context_tables.size()),
                     .candidates = {1, 2}};
  const size_t events = (description.max_seq_len - request.context.size()) / 2;
  request.items.resize(events + 1);
  request.actions.resize(description.takes_actions ? events + 1 : 0);
  EXPECT_TRUE(Fails(model_.forward_nokvcache({&request, 1}), kInvalid, "max_seq_len"));
  request.items.resize(3);
  request.actions.resize(3);
  EXPECT_EQ(Must(model_.forward_nokvcache({&request, 1}))[0].logits.size(),
            2U * description.num_outputs);
}

TEST_F(ModelTest, EachModelCountsItsOwnAuditsAndTheCacheTheirSum) {
  Options options = CpuOptions();
  options.audit_share = 1;
  const Model models[] = {MakeModel(1, options), MakeModel(1, options)};
  KvCache cache = Open(options);
  const Request request = NewRequest(20);
  const Answer first = Must(models[0].forward_with_kvcache({&request, 1}, cache))[0];
  for (const int model : {0, 1, 1}) {
    const Answer hit = Must(models[model].forward_with_kvcache({&request, 1}, cache))[0];
    EXPECT_TRUE(LogitsIdentical(hit.logits, first.logits));
    EXPECT_EQ(hit.tokens, (TokenCounts{.gpu = 40, .computed = 1}));
  }
  EXPECT_EQ(models[0].Stats().audits, 1U);
  EXPECT_EQ(models[1].Stats().audits, 2U);
  EXPECT_EQ(cache.Stats().audits, 3U);
  EXPECT_EQ(cache.Stats().audit_mismatches + cache.Stats().uncached_requests, 0U);
}

TEST_F(ModelTest, RandomWeightsNoticeOneChangedBlock) {
  Request request = NewRequest(128, 16);
  const std::vector<float> before = Must(model_.forward_nokvcache({&request, 1}))[0].logits;
  for (int event = 64; event < 80; ++event) request.items[event] ^= 1;
  EXPECT_FALSE(LogitsNear(Must(model_.forward_nokvcache({&request, 1}))[0].logits, before,
                          CpuTolerance(DType::kBf16)));
}

TEST(PassPlanTest, ASharedHistoryHasOneSetOfRowsAndOneRunOfCandidates) {
  const Weights weights = Must(RandomWeights(TestConfig(), 1));
  std::mt19937_64 random(1);
  const Request request = RandomRequest(weights, 20, 3, random);
  std::vector<PreparedRequest> batch(11);
  for (PreparedRequest& copy : batch) copy = TrustIds(weights.config, request);
  const std::vector<HistoryGroup> groups = GroupByHistory(batch, nullptr);
  ASSERT_EQ(groups.size(), 1U);
  const TokenRange all = {0, 41};
  const int32_t pages[] = {0, 1};
  std::vector<RequestWork> works;
  PassBudget(weights.config).AppendWorks(groups[0], {&all, 1}, pages, works);
  const PassPlan plan = MakePassPlan(weights, works);
  EXPECT_EQ(plan.history_rows, 41);
  EXPECT_EQ(plan.candidate_rows(), 33);
  EXPECT_EQ(plan.runs.size(), 2U);
}

TEST(PassPlanTest, AWideHeadMakesThePiecesSmaller) {
  ModelConfig config = SmallModelConfig(DType::kBf16, 8, 1, 8);
  config.head_sizes = {16384, 1};
  PreparedRequest request = {.candidates = 200'000};
  const PassBudget budget(config);
  std::vector<RequestWork> works;
  budget.AppendWorks({{&request}}, {}, {}, works);
  const size_t candidates = budget.WorksInNextPass(works) * works[0].candidates();
  EXPECT_LE(candidates * 2 * 16384 * sizeof(float), kMaxPassBytes);
}

TEST(PassPlanTest, AHugeBatchIsCutBetweenRequests) {
  const PassBudget budget(DefaultModelConfig());
  const auto fitting_rows = static_cast<int32_t>(kMaxPassBytes / budget.Bytes(1, 0));
  PreparedRequest request;
  const auto in_first_pass = [&](int32_t rows_each) {
    const TokenRange range{0, rows_each};
    return budget.WorksInNextPass(std::vector<RequestWork>(5, {&request, {&range, 1}}));
  };
  EXPECT_EQ(in_first_pass(10), 5U);
  EXPECT_EQ(in_first_pass(fitting_rows / 2), 2U);
  EXPECT_EQ(in_first_pass(fitting_rows * 2), 1U);
  EXPECT_LE(budget.PeakBytes(int64_t{100} * fitting_rows, 10), kMaxPassBytes);
}

TEST(PassPlanTest, SlicesTakeAboutTheirTimeAndCoverEveryRowOnce) {
  const Weights weights = Must(RandomWeights(TestConfig(), 1));
  std::mt19937_64 random(1);
  const Request request = RandomRequest(weights, 200, 1000, random);
  PreparedRequest prepared = TrustIds(weights.config, request);
  const TokenRange compute[] = {{16, 160}, {240, 401}};
  const std::vector<int32_t> pages(51);
  const PassCosts costs = {.history = {1, 0.01}, .candidate = {1, 0.001}};
  const RequestWork whole = {&prepared, compute, pages};
  const std::vector<RequestWork> slices = SliceWorks({&whole, 1}, costs, 100, kPageSize);
  int passes = 0;
  int history_rows = 0;
  int candidate_rows = 0;
  for (std::span rest = slices; !rest.empty(); ++passes) {
    const size_t count = PassBudget(weights.config).WorksInNextPass(rest);
    const PassPlan plan = MakePassPlan(weights, rest.first(count));
    EXPECT_LE(plan.rows(), 100);
    history_rows += plan.history_rows;
    candidate_rows += plan.candidate_rows();
    rest = rest.subspan(count);
  }
  EXPECT_EQ(history_rows, 144 + 161);
  EXPECT_EQ(candidate_rows, 1000);
  EXPECT_LT(passes, 32);
}

class GoldenModelTest : public testing::TestWithParam<const char*> {};

TEST_P(GoldenModelTest, MatchesCachedAndUncached) {
  const std::filesystem::path folder = GoldenModelFolder(GetParam());
  if (folder.empty()) GTEST_SKIP() << kGoldenModelAbsent;
  const Model model = Must(Model::Load(folder, CpuOptions()));
  KvCache cache = Must(KvCache::Open(CpuOptions(), model.kv_layout()));
  const Goldens goldens = ReadGoldens(folder);
  const std::vector<Answer> plain = Must(model.forward_nokvcache(goldens.requests));
  const std::vector<Answer> cold = Must(model.forward_with_kvcache(goldens.requests, cache));
  const std::vector<Answer> warm = Must(model.forward_with_kvcache(goldens.requests, cache));
  for (size_t i = 0; i < plain.size(); ++i) {
    SCOPED_TRACE(i);
    EXPECT_TRUE(
        LogitsNear(plain[i].logits, goldens.logits[i], CpuTolerance(model.kv_layout().dtype)));
    EXPECT_TRUE(LogitsIdentical(cold[i].logits, plain[i].logits));
    EXPECT_TRUE(LogitsIdentical(warm[i].logits, plain[i].logits));
    EXPECT_LT(warm[i].tokens.computed, uint64_t{kPageSize});
  }
}

TEST(CodecErrorTest, TrainedModelsLogitsMoveLittle) {
  const std::filesystem::path folder = GoldenModelFolder("movielens");
  if (folder.empty()) GTEST_SKIP() << kGoldenModelAbsent;
  const Model model = Must(Model::Load(folder, CpuOptions()));
  const std::vector<Request> requests = ReadGoldens(folder).requests;
  for (const auto& [codec, limit] : {std::pair{OffloadCodec::kInt8, 0.004},
                                     {OffloadCodec::kInt4, 0.05},
                                     {OffloadCodec::kInputsInt8, 0.001},
                                     {OffloadCodec::kInputsInt4, 0.008}}) {
    Options options = CpuOptions();
    options.offload_codec = codec;
    KvCache cache = Must(KvCache::Open(options, model.kv_layout()));
    const std::vector<Answer> exact = Must(model.forward_with_kvcache(requests, cache));
    ASSERT_OK(cache.Evict(Tier::kGpu));
    const std::vector<Answer> lossy = Must(model.forward_with_kvcache(requests, cache));
    double error = 0;
    double count = 0;
    for (size_t i = 0; i < exact.size(); ++i) {
      for (size_t j = 0; j < exact[i].logits.size(); ++j, ++count) {
        error += std::abs(lossy[i].logits[j] - exact[i].logits[j]);
      }
    }
    EXPECT_GT(error, 0);
    EXPECT_LT(error / count, limit);
  }
}

INSTANTIATE_TEST_SUITE_P(Models, GoldenModelTest, testing::ValuesIn(kGoldenModels));

}  // namespace
}  // namespace reckv
