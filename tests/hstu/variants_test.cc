// The models of format 2 on the CPU: their arithmetic, their reuse, retrieval and stacks.
#include <gmock/gmock.h>

#include <numeric>

#include "reckv/log.h"
#include "reckv/stack.h"
#include "tests/hstu/model_test.h"
#include "tests/support/hstu_reference.h"
#include "tests/support/hstu_variants.h"
#include "tests/support/temp_folder.h"

namespace reckv {
namespace {

ModelConfig HeadlessConfig(ModelKind kind) {
  ModelConfig config = SmallModelConfig(DType::kFp32, 24, 2, 16);
  config.format = 2;
  config.kind = kind;
  config.head_sizes = {};
  config.action_table.reset();
  config.normalize_state = false;
  return config;
}

class EachVariant : public testing::TestWithParam<Variant> {};

TEST_P(EachVariant, MatchesFloat64) {
  ModelConfig config = GetParam().Of(TestConfig());
  config.dtype = DType::kFp32;
  for (const CpuMath math : {CpuMath::kFp32, CpuMath::kInt16}) {
    Options options = CpuOptions();
    options.cpu_math = math;
    const Model model = MakeModel(1, options, config);
    const Weights& weights = WeightsOf(model);
    std::mt19937_64 random;
    for (const int events : {0, 3, 150}) {
      Request request = RandomRequest(weights, events, 14, random);
      if (events == 3 && config.uses_time()) request.time = request.timestamps.back() + 100;
      EXPECT_TRUE(LogitsNear(Must(model.forward_nokvcache({&request, 1}))[0].logits,
                             ReferenceOutputs(weights, request), CpuTolerance(config.dtype, math)))
          << events << " events in " << model.cpu_math();
    }
  }
}

TEST_P(EachVariant, EveryHitEqualsTheUncachedPass) {
  const Model model = MakeModel(1, CpuOptions(), GetParam().Of(TestConfig()));
  const Weights& weights = WeightsOf(model);
  KvCache cache = Must(KvCache::Open(CpuOptions(), model.kv_layout()));
  std::mt19937_64 random;
  Request request = RandomRequest(weights, 40, 3, random);
  for (int round = 0; round < 40; ++round) {
    SCOPED_TRACE(round);
    const Answer answer = Must(model.forward_with_kvcache({&request, 1}, cache))[0];
    ASSERT_TRUE(
        LogitsIdentical(answer.logits, Must(model.forward_nokvcache({&request, 1}))[0].logits));
    if (round == 1 && GetParam().reused_after_append) {
      EXPECT_LT(answer.tokens.computed, 3 * kPageSize);
    }
    ASSERT_OK(cache.Flush());
    if (round % 3 == 2) {
      ASSERT_OK(cache.Evict(Tier::kGpu));
    }
    if (round % 7 == 6) request.items[random() % request.items.size()] ^= 1;
    if (round % 5 == 4 && weights.config.uses_time()) {
      request.timestamps[random() % request.items.size()] += 300;
    } else {
      AppendEvents(weights, 1 + static_cast<int>(random() % 5), random, request);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, EachVariant, testing::ValuesIn(Variants()),
                         testing::PrintToStringParamName());

TEST(Window, AHitLoadsOnlyTheBlocksThatItReads) {
  ModelConfig config = TestConfig();
  config.format = 2;
  config.context_tables = {};
  config.form.window = 2 * kPageSize;
  const Model model = MakeModel(1, CpuOptions(), config);
  KvCache cache = Must(KvCache::Open(CpuOptions(), model.kv_layout()));
  std::mt19937_64 random;
  const Request request = RandomRequest(WeightsOf(model), 10 * kPageSize, 2, random);
  const Answer cold = Must(model.forward_with_kvcache({&request, 1}, cache))[0];
  ASSERT_OK(cache.Flush());
  ASSERT_OK(cache.Evict(Tier::kGpu));
  const Answer hit = Must(model.forward_with_kvcache({&request, 1}, cache))[0];
  EXPECT_EQ(hit.tokens, TokenCounts{.cpu = 2 * kPageSize});
  EXPECT_TRUE(LogitsIdentical(hit.logits, cold.logits));
}

TEST(Window, APrefetchBringsOnlyTheWindowAndASlowDiskIsPassedOver) {
  ModelConfig config = TestConfig();
  config.format = 2;
  config.context_tables = {};
  config.form.window = 2 * kPageSize;
  const TempFolder ssd;
  Options options = CpuOptions();
  options.ssd_cache_gb = 0.01;
  options.ssd_cache_dir = ssd.path();
  const Model model = MakeModel(1, options, config);
  std::mt19937_64 random;
  const Request request = RandomRequest(WeightsOf(model), 10 * kPageSize, 2, random);
  const Answer expected = Must(model.forward_nokvcache({&request, 1}))[0];
  {
    KvCache cache = Must(KvCache::Open(options, model.kv_layout()));
    Must(model.forward_with_kvcache({&request, 1}, cache));
    ASSERT_OK(cache.Flush());
    ASSERT_OK(cache.Evict(Tier::kGpu));
    ASSERT_OK(cache.Evict(Tier::kCpu));
    Request unranked = request;
    unranked.ranking.task = 99;  // A prefetch ignores the ranking options.
    ASSERT_OK(model.Prefetch(unranked, cache));
    ASSERT_OK(cache.Flush());
    EXPECT_EQ(cache.Stats().blocks.cpu, 2);
  }
  options.restore = Restore::kAuto;
  options.ssd_read_mb_per_s = 0.001;
  KvCache cache = Must(KvCache::Open(options, model.kv_layout()));
  const Answer answer = Must(model.forward_with_kvcache({&request, 1}, cache))[0];
  EXPECT_EQ(answer.tokens, expected.tokens);
  EXPECT_EQ(cache.Stats().blocks_recomputed_by_choice, 2);
  EXPECT_TRUE(LogitsIdentical(answer.logits, expected.logits));
}

TEST(Window, AWindowUnderTheFloorIsAHitWithoutTheBlocksBeforeIt) {
  ModelConfig config = TestConfig();
  config.format = 2;
  config.form.window = kPageSize;
  Options options = CpuOptions();
  options.prefix_cache_min_tokens = 8 * kPageSize;
  options.gpu_cache_gb = BlocksInGiB(config, kPageSize, 26);
  options.cpu_cache_gb = 0;
  const Model model = MakeModel(1, options, config);
  KvCache cache = Must(KvCache::Open(options, model.kv_layout()));
  std::mt19937_64 random;
  const auto new_user = [&] { return RandomRequest(WeightsOf(model), 10 * kPageSize, 2, random); };
  const auto computed = [&](const Request& request) {
    const Answer answer = Must(model.forward_with_kvcache({&request, 1}, cache))[0];
    EXPECT_OK(cache.Flush());
    return answer.tokens.computed;
  };
  const Request returning = new_user();
  computed(returning);
  for (int round = 0; round < 4; ++round) {
    EXPECT_EQ(computed(returning), 1) << "round " << round;
    computed(new_user());
  }
}

TEST(Window, ANanReachesNoFurtherThanTheWindows) {
  ModelConfig config = HeadlessConfig(ModelKind::kStack);
  config.form.window = 10;
  std::vector<float> vectors(size_t{60} * config.hidden_size);
  std::mt19937_64 random;
  for (float& value : vectors) value = std::normal_distribution<float>()(random);
  for (const CpuMath math : {CpuMath::kFp32, CpuMath::kInt16}) {
    Options options = CpuOptions();
    options.cpu_math = math;
    const Stack stack = Must(MakeStack(Must(RandomWeights(config, 1)), options));
    const auto last_state = [&](const std::vector<float>& history) {
      const StackRequest request = {.history = {history.data(), 60}};
      return Must(stack.Forward({&request, 1}, nullptr))[0].states;
    };
    // Two layers look 20 tokens back from token 59.
    for (const size_t token : {30, 38, 39}) {
      std::vector<float> spoiled = vectors;
      spoiled[token * config.hidden_size] = NAN;
      EXPECT_EQ(StatesIdentical(last_state(spoiled), last_state(vectors)) ? "clean" : "spoiled",
                std::string(token < 39 ? "clean" : "spoiled"))
          << "token " << token;
    }
  }
}

class Retrieval : public testing::Test {
 protected:
  Answer Ask(const Request& request) {
    return Must(model_.forward_with_kvcache({&request, 1}, cache_))[0];
  }

  Model model_ = MakeModel(1, CpuOptions(), HeadlessConfig(ModelKind::kRetrieval));
  const Weights& weights_ = WeightsOf(model_);
  KvCache cache_ = Must(KvCache::Open(CpuOptions(), model_.kv_layout()));
  std::mt19937_64 random_;
  Request request_ = RandomRequest(weights_, 4 * kPageSize + 1, 0, random_);
};

TEST_F(Retrieval, ScoresAreProductsWithTheLastState) {
  Request last = request_;
  last.candidates = {last.items.back()};
  last.items.pop_back();
  const std::vector<double> state = ReferenceOutputs(weights_, last);
  const std::vector<double> scores = reference::Linear(weights_.catalogue, state);

  request_.user_vector = true;
  request_.candidates = {0, 77, 9999};
  for (const uint64_t computed : {4 * kPageSize + 1, 1}) {
    const Answer answer = Ask(request_);
    EXPECT_EQ(answer.tokens.computed, computed);
    EXPECT_TRUE(StatesNear(answer.user_vector, state, 2e-4));
    EXPECT_TRUE(LogitsNear(answer.logits, std::vector{scores[0], scores[77], scores[9999]}, 2e-4));
    ASSERT_OK(cache_.Flush());
  }
}

TEST_F(Retrieval, EqualsRankingEveryItemAsACandidate) {
  const std::vector<RankingOptions> rankings = {{},
                                                {.presence_penalty = -100},
                                                {.repetition_penalty = 0.1},
                                                {.top_k = 3},
                                                {.top_p = 0.05},
                                                {.min_p = 0.5}};
  for (const bool exclude_seen : {false, true}) {
    for (const RankingOptions& ranking : rankings) {
      Request all = request_;
      all.ranking = ranking;
      Request best = all;
      all.candidates.resize(weights_.catalogue.weight.rows);
      std::iota(all.candidates.begin(), all.candidates.end(), 0);
      for (const int64_t seen : all.items) {
        if (exclude_seen) std::erase(all.candidates, seen);
      }
      best.retrieve = 50;
      best.exclude_seen = exclude_seen;
      std::vector<RankedItem> expected = Ask(all).ranked;
      expected.resize(std::min<size_t>(expected.size(), 50));
      EXPECT_EQ(Ask(best).ranked, expected) << "ranking " << &ranking - rankings.data();
    }
  }
}

class StackTest : public testing::Test {
 protected:
  static constexpr int kWidth = 24;
  static constexpr int kTokens = 4 * kPageSize + 1;

  StackTest() {
    std::mt19937_64 random;
    for (float& value : vectors_) value = std::normal_distribution<float>()(random);
    std::iota(keys_.begin(), keys_.end(), 0);
  }

  static Stack MakeStack(double audit_share) {
    Options options = CpuOptions();
    options.audit_share = audit_share;
    return Must(
        reckv::MakeStack(Must(RandomWeights(HeadlessConfig(ModelKind::kStack), 1)), options));
  }

  StackAnswer Run(const Stack& stack, KvCache* cache, std::span<const uint64_t> keys = {}) {
    const StackRequest request = {.user = 7, .history = {vectors_.data(), kTokens}, .keys = keys};
    StackAnswer answer = Must(stack.Forward({&request, 1}, cache))[0];
    EXPECT_OK(cache_.Flush());
    return answer;
  }

  std::vector<float> vectors_ = std::vector<float>(size_t{kTokens} * kWidth);
  std::vector<uint64_t> keys_ = std::vector<uint64_t>(kTokens);
  Stack stack_ = MakeStack(0);
  KvCache cache_ = Must(KvCache::Open(CpuOptions(), stack_.kv_layout()));
};

TEST_F(StackTest, AChangedVectorEndsTheHit) {
  Run(stack_, &cache_);
  EXPECT_EQ(Run(stack_, &cache_).tokens, (TokenCounts{.gpu = kTokens - 1, .computed = 1}));
  vectors_[size_t{2} * kPageSize * kWidth + 5] += 1;
  const StackAnswer changed = Run(stack_, &cache_);
  EXPECT_EQ(changed.tokens.gpu, 2 * kPageSize);
  EXPECT_TRUE(StatesIdentical(changed.states, Run(stack_, nullptr).states));
}

TEST_F(StackTest, AHistoryHitsOnlyUnderItsOwnDivisor) {
  ModelConfig config = HeadlessConfig(ModelKind::kStack);
  config.form.concat_output = true;  // Without it, the norm hides the divisor.
  const auto make = [&](float divisor) {
    config.scaling_seqlen = divisor;
    return Must(reckv::MakeStack(Must(RandomWeights(config, 1)), CpuOptions()));
  };
  const Stack stack = make(16);
  KvCache cache = Must(KvCache::Open(CpuOptions(), stack.kv_layout()));
  for (const auto& [divisor, computed] :
       {std::pair{16.0F, kTokens}, {3, kTokens}, {16, 1}, {3, 1}}) {
    StackRequest request = {.history = {vectors_.data(), kTokens}};
    const std::vector<float> expected =
        Must(make(divisor).Forward({&request, 1}, nullptr))[0].states;
    std::vector<float> states(kWidth);
    request.scaling_seqlen = divisor;
    request.states = states.data();
    EXPECT_EQ(Must(stack.Forward({&request, 1}, &cache))[0].tokens.computed, computed);
    EXPECT_TRUE(StatesIdentical(states, expected));
    ASSERT_OK(cache.Flush());
  }
}

TEST_F(StackTest, EqualKeysInOneBatchDoNotMergeItsHistories) {
  const std::vector<float> other(vectors_.rbegin(), vectors_.rend());
  const std::vector<StackRequest> batch = {{.history = {vectors_.data(), kTokens}, .keys = keys_},
                                           {.history = {other.data(), kTokens}, .keys = keys_}};
  EXPECT_TRUE(StatesIdentical(Must(stack_.Forward(batch, &cache_))[1].states,
                              Must(stack_.Forward({&batch[1], 1}, nullptr))[0].states));
}

TEST_F(StackTest, AnAuditCatchesKeysThatMissAChange) {
  const Stack audited = MakeStack(1);
  Run(audited, &cache_, keys_);
  Run(audited, &cache_, keys_);
  EXPECT_EQ(cache_.Stats().audits, 1);
  EXPECT_EQ(cache_.Stats().audit_mismatches, 0);

  for (float& value : std::span(vectors_).first(size_t{3} * kPageSize * kWidth)) value = -value;
  const std::vector<float> right = Run(stack_, nullptr).states;
  EXPECT_FALSE(StatesNear(Run(stack_, &cache_, keys_).states, right, 0.01));
  EXPECT_TRUE(StatesIdentical(Run(audited, &cache_, keys_).states, right));
  EXPECT_EQ(cache_.Stats().audit_mismatches, 1);
  EXPECT_EQ(audited.Stats().audit_mismatches, 1);
  EXPECT_EQ(stack_.Stats().audits, 0);
  EXPECT_EQ(Run(stack_, &cache_, keys_).tokens, TokenCounts{.computed = kTokens});
}

TEST_F(ModelTest, ASlidHistoryIsCounted) {
  KvCache cache = Open(CpuOptions());
  Request request = NewRequest(40);
  Score({request}, cache);
  AppendEvents(weights_, 2, random_, request);
  Score({request, NewRequest(40)}, cache);
  EXPECT_EQ(cache.Stats().misses_changed_start, 0);
  const Request before = request;
  request.items.erase(request.items.begin());
  request.actions.erase(request.actions.begin());
  Score({request}, cache);
  ASSERT_OK(cache.Flush());
  Score({before}, cache);  // Another start again, but a hit.
  EXPECT_EQ(cache.Stats().misses_changed_start, 1);
  EXPECT_EQ(cache.Stats().misses_history_cap, 0);
}

class TruncatingModelTest : public testing::Test {
 protected:
  TruncatingModelTest() {
    config_.max_seq_len = 64;
    config_.truncate_history = true;
    SetLogSink([this](LogLevel, std::string_view line) { log_.emplace_back(line); });
  }
  ~TruncatingModelTest() override { SetLogSink(nullptr); }

  // Serves a history of each length from 60 to 80, or only the last `window` events of each.
  CacheStats Grow(int window = 80) {
    const Model model = MakeModel(1, options_, config_);
    KvCache cache = Must(KvCache::Open(options_, model.kv_layout()));
    std::mt19937_64 random;
    const Request whole = RandomRequest(WeightsOf(model), 80, 1, random);
    log_.clear();
    EXPECT_OK(model.forward_nokvcache({&whole, 1}).status());
    for (int events = 60; events <= 80; ++events) {
      EXPECT_TRUE(events > 65 || log_.empty()) << log_.front();
      Request request = whole;
      request.items.assign(whole.items.begin() + std::max(events - window, 0),
                           whole.items.begin() + events);
      EXPECT_OK(model.forward_with_kvcache({&request, 1}, cache).status());
    }
    return cache.Stats();
  }

  ModelConfig config_ = HeadlessConfig(ModelKind::kRetrieval);
  Options options_ = CpuOptions();
  std::vector<std::string> log_;
};

TEST_F(TruncatingModelTest, WarnsOnceAndDoesNotBlameTheCaller) {
  const CacheStats stats = Grow();
  EXPECT_EQ(stats.misses_history_cap, 16);
  EXPECT_EQ(stats.misses_changed_start, 0);
  ASSERT_EQ(log_.size(), 1);
  EXPECT_THAT(log_[0], testing::HasSubstr("set history_stride to 8: the model then sees only the "
                                          "last 57 to 64 events"));
}

TEST_F(TruncatingModelTest, TheRemedyBringsTheHitsBack) {
  options_.history_stride = 8;
  EXPECT_EQ(Grow().misses_history_cap, 2);
  EXPECT_TRUE(log_.empty());
}

TEST_F(TruncatingModelTest, TheRemedyAllowsForTheReuseFloor) {
  options_.prefix_cache_min_tokens = 128;
  Grow();
  ASSERT_EQ(log_.size(), 1);
  EXPECT_THAT(log_[0], testing::HasSubstr("to 8 and prefix_cache_min_tokens to 0:"));
}

TEST_F(TruncatingModelTest, NoStrideIsAdvisedIfEveryAppendMissesAnyway) {
  config_.position_buckets = 64;
  config_.positions_from_end = true;
  Grow();
  EXPECT_TRUE(log_.empty());
}

TEST_F(TruncatingModelTest, AWindowOfTheCallersOwnIsStillTheCallers) {
  const CacheStats stats = Grow(/*window=*/70);
  EXPECT_EQ(stats.misses_history_cap, 6);
  EXPECT_EQ(stats.misses_changed_start, 10);
}

}  // namespace
}  // namespace reckv
