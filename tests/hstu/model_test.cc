// The public Model over the real cache: goldens, and the promise that a hit is never wrong.
#include <gtest/gtest.h>

#include <fstream>
#include <thread>

#include "base/units.h"
#include "hstu/pass_plan.h"
#include "hstu/ranker.h"
#include "hstu/request.h"
#include "storage/ssd_format.h"
#include "tests/support/hstu_goldens.h"
#include "tests/support/hstu_models.h"
#include "tests/support/status.h"
#include "tests/support/temp_folder.h"

namespace reckv {
namespace {

constexpr int kPageSize = 8;

Options CpuOptions(int threads = 2) {
  return {.device = "cpu",
          .threads = threads,
          .gpu_cache_gb = 0.01,
          .cpu_cache_gb = 0.01,
          .page_size = kPageSize,
          .prefix_cache_min_tokens = 0,
          .restore = Restore::kLoad};
}

ModelConfig TestConfig() {
  ModelConfig config = SmallModelConfig(DType::kBf16, 24, 2, 16);
  config.num_layers = 3;
  config.position_buckets = 64;
  config.context_tables = {"user"};
  return config;
}

Model MakeModel(uint64_t seed, const Options& options = CpuOptions(),
                const ModelConfig& config = TestConfig()) {
  return Must(Ranker::MakeModel(Must(RandomWeights(config, seed)), options));
}

double BlocksInGiB(const ModelConfig& config, int page_size, int blocks) {
  return ToGiB(2 * ElementBytes(config.dtype) * config.attention_width() * config.num_layers *
               page_size * blocks);
}

class ModelTest : public testing::Test {
 protected:
  Request NewRequest(int events, int candidates = 3) {
    return RandomRequest(weights_, events, candidates, random_);
  }

  Options SsdOptions() const {
    Options options = CpuOptions();
    options.ssd_cache_gb = 0.004;
    options.ssd_cache_dir = folder_.path();
    options.ssd_admission = SsdAdmission::kAll;
    return options;
  }

  KvCache Open(const Options& options) const {
    return Must(KvCache::Open(options, model_.kv_layout()));
  }

  // Checks each answer against the request alone, uncached, on one thread. Gives the sources.
  TokenCounts Score(const std::vector<Request>& batch, KvCache& cache) const {
    const std::vector<Answer> answers = Must(model_.forward_with_kvcache(batch, cache));
    TokenCounts total;
    for (size_t i = 0; i < batch.size(); ++i) {
      const Answer plain = Must(twin_.forward_nokvcache({&batch[i], 1}))[0];
      EXPECT_TRUE(LogitsIdentical(answers[i].logits, plain.logits)) << "request " << i;
      const TokenCounts& tokens = answers[i].tokens;
      EXPECT_EQ(tokens.gpu + tokens.cpu + tokens.ssd + tokens.computed, plain.tokens.computed);
      total += tokens;
    }
    return total;
  }

  // Leaves every block in the SSD tier alone.
  static void PushToSsd(KvCache& cache) {
    EXPECT_OK(cache.Flush());
    EXPECT_OK(cache.Evict(Tier::kGpu));
    EXPECT_OK(cache.Evict(Tier::kCpu));
  }

  // Users come back with longer, edited, shortened, slid and borrowed histories.
  TokenCounts Churn(KvCache& cache, uint64_t seed, int rounds) const {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    std::mt19937_64 random(seed);
    const auto below = [&](size_t limit) { return static_cast<int>(random() % limit); };
    std::mt19937_64 shared(0);  // Every thread starts from the same users.
    std::vector<Request> users(6);
    for (Request& user : users) user = RandomRequest(weights_, shared() % 40, 0, shared);

    TokenCounts total;
    for (int round = 0; round < rounds && !HasFailure(); ++round) {
      std::vector<Request> batch(1 + below(3));
      for (Request& request : batch) {
        Request& user = users[below(users.size())];
        const int events = static_cast<int>(user.items.size());
        const int change = events > 60 ? 0 : below(14);
        if (change == 0) {
          user.items.resize(below(events + 1));
          user.actions.resize(user.items.size());
        } else if (change == 1 && events > 0) {
          user.actions[below(events)] ^= 1;
        } else if (change == 2 && events > 0) {
          user.items.erase(user.items.begin());
          user.actions.erase(user.actions.begin());
        } else if (change == 3) {
          user.user = users[below(users.size())].user;
        } else if (change == 4) {
          user.context[0] ^= 1;
        } else {
          AppendEvents(weights_, below(5), random, user);
        }
        request = user;
        request.candidates = RandomRequest(weights_, 0, below(4), random).candidates;
      }
      total += Score(batch, cache);
      if (below(3) == 0) {
        EXPECT_OK(cache.Flush());
      }
      if (below(4) == 0) {
        EXPECT_OK(cache.Evict(static_cast<Tier>(below(2))));
      }
      if (below(8) == 0) {
        EXPECT_OK(cache.Evict(static_cast<Tier>(below(3)), batch[0].user));
      }
    }
    return total;
  }

  // Room for about two long histories in memory, and not for all on the SSD.
  Options TightOptions(int page_size) const {
    Options options = SsdOptions();
    options.page_size = page_size;
    options.gpu_cache_gb = BlocksInGiB(weights_.config, page_size, 200 / page_size);
    options.cpu_cache_gb = BlocksInGiB(weights_.config, page_size, 300 / page_size);
    options.ssd_cache_gb = 0.002;
    return options;
  }

  // Its workspace is so small that most cold batches take several passes.
  const Model model_ = Must(Ranker::MakeModel(Must(RandomWeights(TestConfig(), 1)), CpuOptions(3),
                                              100 * RowBytes(TestConfig())));
  const Model twin_ = MakeModel(1, CpuOptions(1));
  const Weights& weights_ = Ranker::Of(model_).weights();
  std::mt19937_64 random_{7};
  TempFolder folder_;
};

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

TEST_F(ModelTest, ThreadsShareAModelAndACache) {
  Options options = TightOptions(kPageSize);
  options.load_timeout_ms = 200;
  KvCache cache = Open(options);
  {
    std::vector<std::jthread> threads;
    for (int seed = 0; seed < 4; ++seed)
      threads.emplace_back([&, seed] { Churn(cache, seed, 40); });
  }
  EXPECT_GT(cache.Stats().tokens.gpu, 0U);
}

TEST_F(ModelTest, HolesAreRecomputed) {
  KvCache cache = Open(CpuOptions());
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
  config.max_seq_len = 1 + 2 * 256 + 3;
  const Model capped = Must(Ranker::MakeModel(weights_, options));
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

TEST_F(ModelTest, TheVersionNamesWhatChangesALogit) {
  const std::string& version = model_.kv_layout().model_version;
  ModelConfig config = TestConfig();
  config.max_seq_len = 77;
  EXPECT_EQ(MakeModel(1, CpuOptions(), config).kv_layout().model_version, version);
  config.scaling_seqlen += 1;
  EXPECT_NE(MakeModel(1, CpuOptions(), config).kv_layout().model_version, version);
  Options named = CpuOptions();
  named.model_version = "v7";
  EXPECT_EQ(MakeModel(1, named).kv_layout().model_version, "v7");

  // Stored blocks are keyed by this value, so it must not change from release to release.
  EXPECT_EQ(Must(Model::Load(GoldenModelFolder("context"), CpuOptions())).kv_layout().model_version,
            "hstu-aa23f3e02c8d1af43e5132da554957f6");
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
  refused(NewRequest(4095, 2), "max_seq_len of 8192");
  EXPECT_EQ(cache.Stats().requests, 0U);
  EXPECT_TRUE(Must(model_.forward_with_kvcache({}, cache)).empty());
}

TEST_F(ModelTest, RandomWeightsNoticeOneChangedBlock) {
  Request request = NewRequest(128, 16);
  const std::vector<float> before = Must(model_.forward_nokvcache({&request, 1}))[0].logits;
  for (int event = 64; event < 80; ++event) request.items[event] ^= 1;
  EXPECT_FALSE(LogitsNear(Must(model_.forward_nokvcache({&request, 1}))[0].logits, before,
                          CpuTolerance(DType::kBf16)));
}

TEST(PassPlanTest, AHugeBatchIsCutBetweenRequests) {
  const ModelConfig config = DefaultModelConfig();
  const auto fitting_rows = static_cast<int32_t>(kMaxPassBytes / RowBytes(config));
  const Request request;
  const auto in_first_pass = [&](int32_t rows_each) {
    const TokenRange range{0, rows_each};
    return RequestsInNextPass(config, std::vector<RequestWork>(5, {&request, {&range, 1}}),
                              kMaxPassBytes);
  };
  EXPECT_EQ(in_first_pass(10), 5U);
  EXPECT_EQ(in_first_pass(fitting_rows / 2), 2U);
  EXPECT_EQ(in_first_pass(fitting_rows * 2), 1U);
  EXPECT_LE(Ranker::WorkspaceBytes(config, int64_t{100} * fitting_rows, 10), kMaxPassBytes);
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
  for (const auto& [codec, limit] :
       {std::pair{OffloadCodec::kInt8, 0.004}, {OffloadCodec::kInt4, 0.05}}) {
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
