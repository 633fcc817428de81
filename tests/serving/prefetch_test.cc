#include "tests/serving/engine_test.h"
#include "tests/support/hstu_variants.h"

namespace reckv {
namespace {

class PrefetchTest : public EngineTest {};

TEST_F(PrefetchTest, ItLoadsWhatIsStoredAndComputesTheRest) {
  for (const OffloadCodec codec : {OffloadCodec::kNone, OffloadCodec::kInputs}) {
    const TempFolder ssd;
    Options options = SsdOptions();
    options.ssd_cache_dir = ssd.path();
    options.offload_codec = codec;
    options.prefix_cache_min_tokens = 256;  // A first piece may be shorter.
    KvCache cache = Open(options);
    Engine engine = Start(&cache, options);
    std::vector<Request> users = NewUsers(2, 200);
    Serve(engine, {users[0]});
    PushToSsd(cache);
    AppendEvents(weights_, 100, random_, users[0]);

    for (Request announced : users) {
      announced.candidates = {-1};
      announced.ranking.task = 99;
      EXPECT_OK(engine.Prefetch(announced));
    }
    EXPECT_EQ(AwaitPrefetches(engine), PrefetchStats{.ready = 2});
    EXPECT_EQ(cache.Stats().requests, 1);
    EXPECT_EQ(Serve(engine, users), (TokenCounts{.gpu = 1000, .computed = 2}));
    EXPECT_EQ(engine.Stats().prefetches, PrefetchStats{.used = 2});
  }
}

TEST_F(PrefetchTest, PiecesChangeNoBitInAnyVariantOrInARetrievalModel) {
  std::vector<ModelConfig> configs;
  for (const Variant& variant : Variants()) configs.push_back(variant.Of(TestConfig()));
  ModelConfig& retrieval = configs.emplace_back(configs.front());
  retrieval.kind = ModelKind::kRetrieval;
  retrieval.head_sizes = {};
  retrieval.action_table.reset();
  for (const ModelConfig& config : configs) {
    const Model model = MakeModel(1, CpuOptions(), config);
    KvCache cache = Must(KvCache::Open(CpuOptions(), model.kv_layout()));
    Engine engine = Must(Engine::Start(model, &cache, CpuOptions()));
    // A model that seems so slow has pieces of a few pages.
    for (int i = 0; i < 20; ++i)
      ModelCore::Of(model)->loaded().runner().meter().Record({{1e12, 1e12}, 1e12});
    const Request user = RandomRequest(WeightsOf(model), 150, 3, random_);
    EXPECT_OK(engine.Prefetch(user));
    AwaitPrefetches(engine);
    const Answer answer = Must(engine.Submit(user).answer.get());
    EXPECT_LE(answer.tokens.computed, kPageSize);
    EXPECT_TRUE(
        LogitsIdentical(answer.logits, Must(model.forward_nokvcache({&user, 1}))[0].logits));
    EXPECT_EQ(engine.Stats().prefetches, PrefetchStats{.used = 1});
  }
}

TEST_F(PrefetchTest, PausesWithinLayersChangeNoBit) {
  for (const int threads : {1, 3}) {
    const Model model = MakeModel(1, CpuOptions(threads));
    KvCache cache = Open(CpuOptions());
    Engine engine = Must(Engine::Start(model, &cache, CpuOptions()));
    const Request user = NewRequest(600);
    EXPECT_OK(engine.Prefetch(user));
    while (engine.Stats().prefetches.pending > 0) {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
      const BusyDevice busy;
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
    EXPECT_EQ(Serve(engine, {user}).computed, 1);
  }
}

TEST_F(PrefetchTest, ItWaitsForOtherEnginesRequestsAndIsLateOnceItsOwnHasCome) {
  KvCache cache = Open(CpuOptions());
  Engine engine = Start(&cache, CpuOptions());
  Engine other = Must(Engine::Start(twin_, nullptr, CpuOptions()));
  Request huge = NewRequest(400);
  huge.candidates.resize(kMaxCandidates);
  Engine::Submission running = other.Submit(huge);
  const std::vector<Request> users = NewUsers(2, 20);
  for (const Request& user : users) EXPECT_OK(engine.Prefetch(user));
  EXPECT_EQ(Serve(engine, {users[1]}), TokenCounts{.computed = 41});
  EXPECT_EQ(engine.Stats().prefetches, (PrefetchStats{.pending = 1, .late = 1}));
  running.ticket.Cancel();
  EXPECT_EQ(AwaitPrefetches(engine), (PrefetchStats{.ready = 1, .late = 1}));
}

TEST_F(PrefetchTest, ForgetCancelsItEvenWhileTheDeviceIsBusy) {
  KvCache cache = Open(CpuOptions());
  Engine engine = Start(&cache, CpuOptions());
  const std::vector<Request> users = NewUsers(3, 20);
  const Time before = std::chrono::steady_clock::now();
  {
    const BusyDevice busy;
    EXPECT_OK(engine.Prefetch(users[0]));
    EXPECT_OK(engine.Prefetch(users[1]));
    for (const Request& user : users) EXPECT_OK(cache.Forget(user.user));
    EXPECT_OK(engine.Prefetch(users[2], before));
    EXPECT_EQ(AwaitPrefetches(engine), PrefetchStats{.dropped = 3});
  }
  EXPECT_EQ(Serve(engine, users), TokenCounts{.computed = 3 * 41});
}

TEST_F(PrefetchTest, ForgetFreesAHistoryThatWaitsBehindOthers) {
  KvCache cache = Open(CpuOptions());
  Engine engine = Start(&cache, CpuOptions());
  const std::vector<Request> users = NewUsers(2, 20);
  const BusyDevice busy;
  for (const Request& user : users) EXPECT_OK(engine.Prefetch(user));
  EXPECT_OK(cache.Forget(users[1].user));
  Await([&] { return engine.Stats().prefetches.dropped > 0; });
  EXPECT_EQ(engine.Stats().prefetches, (PrefetchStats{.pending = 1, .dropped = 1}));
}

TEST_F(PrefetchTest, ASlowLoadHoldsUpNoOtherPrefetchAndGivesItsPagesToARequest) {
  const Request slow = NewRequest(40);
  Options options;
  WithSlowUser(slow, options);
  options.gpu_cache_gb = BlocksInGiB(TestConfig(), kPageSize, 48);
  KvCache cache = Open(options);
  Engine engine = Start(&cache, options);
  EXPECT_OK(engine.Prefetch(slow));
  EXPECT_OK(engine.Prefetch(NewRequest(20)));
  Await([&] { return engine.Stats().prefetches.ready == 1; });

  Serve(engine, {NewRequest(180)});
  EXPECT_EQ(cache.Stats().uncached_requests, 0);
  engine.Close();
  EXPECT_EQ(engine.Stats().prefetches, (PrefetchStats{.wasted = 1, .dropped = 1}));
  EXPECT_EQ(engine.Prefetch(slow).code(), StatusCode::kUnavailable);
}

TEST_F(PrefetchTest, ItGivesItsPagesToTheRequestOfAnotherEngineOnItsCache) {
  const Request slow = NewRequest(40);
  Options options;
  WithSlowUser(slow, options);
  options.gpu_cache_gb = BlocksInGiB(TestConfig(), kPageSize, 48);
  KvCache cache = Open(options);
  Engine warming = Start(&cache, options);
  Engine serving = Start(&cache, options);
  EXPECT_OK(warming.Prefetch(slow));
  EXPECT_OK(warming.Prefetch(NewRequest(20)));
  Await([&] { return warming.Stats().prefetches.ready == 1; });

  Serve(serving, {NewRequest(180)});
  EXPECT_EQ(cache.Stats().uncached_requests, 0);
}

TEST_F(PrefetchTest, OnlyABadHistoryFailsAndWhatCannotBeKeptIsDropped) {
  Options options = CpuOptions();
  options.gpu_cache_gb = BlocksInGiB(TestConfig(), kPageSize, 4);
  options.prefix_cache_min_tokens = 2 * kPageSize;
  KvCache small = Open(options);
  for (const KvCache* const cache : {static_cast<KvCache*>(nullptr), &small}) {
    Engine engine = Start(cache, options);
    EXPECT_OK(engine.Prefetch(NewRequest(5)));  // It is under the floor.
    Request user = NewRequest(40);
    EXPECT_OK(engine.Prefetch(user));
    user.items[1] = -4;
    EXPECT_THAT(engine.Prefetch(user).message(), testing::HasSubstr("items[1] is -4"));
    EXPECT_EQ(engine.Stats().prefetches, PrefetchStats{.dropped = 2});
  }
}

TEST_F(PrefetchTest, EveryAnswerIsTheUncachedOneAmongPrefetchesEvictionsAndErasures) {
  for (int seed = 0; seed < 6; ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    std::mt19937_64 random(seed);
    const TempFolder ssd;
    Options options = SsdOptions();
    options.ssd_cache_dir = ssd.path();
    options.gpu_cache_gb = BlocksInGiB(TestConfig(), kPageSize, seed % 3 == 0 ? 40 : 200);
    options.offload_codec = seed % 2 == 0 ? OffloadCodec::kNone : OffloadCodec::kInputs;
    options.max_queued_requests = 4;
    KvCache cache = Open(options);
    Engine engine = Start(&cache, options);
    std::vector<Request> users = NewUsers(8, 60);
    const auto anyone = [&]() -> Request& { return users[random() % users.size()]; };
    constexpr uint64_t kRounds = 30;
    for (uint64_t round = 0; round < kRounds; ++round) {
      Request& user = anyone();
      AppendEvents(weights_, static_cast<int>(random() % 12), random, user);
      for (const Request* announced : {&user, &anyone(), &anyone()})
        EXPECT_OK(engine.Prefetch(*announced));
      std::this_thread::sleep_for(std::chrono::microseconds(random() % 2000));
      EXPECT_OK(round % 5 == 0 ? cache.Forget(anyone().user)
                               : cache.Evict(static_cast<Tier>(random() % 2), anyone().user));
      Serve(engine, {user, anyone()});
    }
    engine.Close();
    const PrefetchStats stats = engine.Stats().prefetches;
    EXPECT_EQ(stats.used + stats.late + stats.wasted + stats.dropped, 3 * kRounds);
    EXPECT_OK(cache.Flush());
    EXPECT_EQ(cache.Stats().leased_blocks, 0);
  }
}

}  // namespace
}  // namespace reckv
