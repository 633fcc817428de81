#include "tests/serving/engine_test.h"

#include <fstream>

namespace reckv {
namespace {

using testing::HasSubstr;

TEST_F(EngineTest, EveryAnswerIsTheUncachedOneWhateverTheTiersAndThePool) {
  for (int seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    std::mt19937_64 random(seed);
    const TempFolder ssd;
    Options options = SsdOptions();
    options.ssd_cache_dir = ssd.path();
    options.gpu_cache_gb = BlocksInGiB(TestConfig(), kPageSize, seed % 3 == 0 ? 12 : 70);
    options.offload_codec = seed % 2 == 0 ? OffloadCodec::kNone : OffloadCodec::kInputs;
    options.restore = seed % 4 < 2 ? Restore::kLoad : Restore::kAuto;
    options.max_batch_tokens = seed % 5 == 0 ? 16 : 0;
    KvCache cache = Open(options);
    Engine engine = Start(&cache, options);
    std::vector<Request> users = NewUsers(10, 20);
    TokenCounts total;
    for (int round = 0; round < 8; ++round) {
      std::vector<Request> burst;
      for (int i = 0; i < 12; ++i) {
        Request& user = users[random() % users.size()];
        AppendEvents(weights_, static_cast<int>(random() % 6), random, user);
        burst.push_back(user);
        burst.back().candidates.resize(random() % 4);
      }
      total += Serve(engine, burst);
      if (round % 2 == 1) PushToSsd(cache);
    }
    EXPECT_TRUE(total.ssd > 0 || options.restore == Restore::kAuto);
    EXPECT_EQ(engine.Stats().answered, 96);
    EXPECT_EQ(cache.Stats().requests, 96);
    EXPECT_EQ(cache.Stats().leased_blocks, 0);
  }
}

TEST_F(EngineTest, ADamagedBlockRestartsItsBatchAndSpoilsNoAnswer) {
  const Options options = SsdOptions();
  KvCache cache = Open(options);
  Engine engine = Start(&cache, options);
  const std::vector<Request> users = NewUsers(12, 30);
  Serve(engine, users);
  PushToSsd(cache);
  std::fstream data(folder_.path() / "reckv.data", std::ios::in | std::ios::out | std::ios::binary);
  for (int offset = 6000; offset < 700'000; offset += 50'000)
    data.seekp(offset).write("spoiled", 7);
  data.close();
  EXPECT_GT(Serve(engine, users).ssd, 0);
  EXPECT_GT(cache.Stats().replans, 0);
}

TEST_F(EngineTest, ABadRequestFailsAloneAndWithoutACacheAllIsComputed) {
  Engine engine = Start(nullptr, CpuOptions());
  Request bad = NewRequest(3);
  bad.items[1] = -4;
  Engine::Submission refused = engine.Submit(bad);
  EXPECT_EQ(Serve(engine, NewUsers(20, 4)), TokenCounts{.computed = 20 * 9});
  EXPECT_THAT(refused.answer.get().status().message(), HasSubstr("items[1] is -4"));
  EXPECT_EQ(engine.Stats().failed, 1);
}

TEST_F(EngineTest, AnswersThatAreNotFiniteAreCounted) {
  Weights weights = Must(RandomWeights(TestConfig(), 1));
  const std::vector<float> infinite(weights.head.back().bias.columns, INFINITY);
  weights.head.back().bias.data = reinterpret_cast<const std::byte*>(infinite.data());
  weights.head.back().bias.dtype = DType::kFp32;
  const Model broken = Must(MakeModel(std::move(weights), CpuOptions()));
  for (const Model* const model : {&broken, static_cast<const Model*>(&model_)}) {
    Engine engine = Must(Engine::Start(*model, nullptr, CpuOptions()));
    Must(engine.Submit(NewRequest(3)).answer.get());
    EXPECT_EQ(engine.Stats().non_finite, model == &broken ? 1 : 0);
  }
}

TEST_F(EngineTest, ASlowLoadHoldsUpNobodyAndCanBeCancelled) {
  const std::vector<Request> slow = NewUsers(1, 40);
  Options options;
  KvCache cache = WithSlowUser(slow[0], options);
  Engine engine = Start(&cache, options);
  // The idle device starts the first, whose pass then waits for its layers.
  Engine::Submission first = engine.Submit(slow[0]);
  Engine::Submission second = engine.Submit(slow[0]);
  Serve(engine, NewUsers(10, 20));
  second.ticket.Cancel();
  EXPECT_THAT(second.answer.get().status().message(), HasSubstr("cancelled"));
  EXPECT_EQ(first.answer.wait_for(std::chrono::seconds(0)), std::future_status::timeout);
  first.ticket.Cancel();
  EXPECT_THAT(first.answer.get().status().message(), HasSubstr("cancelled"));
  EXPECT_EQ(engine.Stats().cancelled, 2);
  EXPECT_EQ(cache.Stats().leased_blocks, 0);
}

TEST_F(EngineTest, WhatCannotBeServedIsShedWithoutTouchingTheCache) {
  const Request slow = NewRequest(40);
  Options options;
  KvCache cache = WithSlowUser(slow, options);
  options.max_queued_requests = 1;
  Engine engine = Start(&cache, options);
  const auto now = std::chrono::steady_clock::now;
  const auto shed = [](Engine::Submission submission, const char* why) {
    const Status status = submission.answer.get().status();
    EXPECT_EQ(status.code(), StatusCode::kResourceExhausted);
    EXPECT_THAT(status.message(), HasSubstr(why));
  };
  shed(engine.Submit(NewRequest(400), now() + std::chrono::microseconds(1)), "deadline");
  shed(engine.Submit(slow, now() + std::chrono::seconds(5)), "deadline");
  Engine::Submission waiting = engine.Submit(slow);
  shed(engine.Submit(NewRequest(1)), "max_queued_requests");
  waiting.ticket.Cancel();
  engine.Close();
  EXPECT_EQ(engine.Stats().shed, 3);
  EXPECT_EQ(cache.Stats().requests, 0);
  EXPECT_EQ(engine.Submit(slow).answer.get().status().code(), StatusCode::kUnavailable);
}

TEST_F(EngineTest, LongWorkLetsOthersByAndStopsWhenItIsCancelled) {
  KvCache cache = Open(CpuOptions());
  for (const KvCache* const cached : {static_cast<KvCache*>(nullptr), &cache}) {
    Engine engine = Start(cached, CpuOptions());
    Request huge = NewRequest(400);
    huge.candidates.resize(kMaxCandidates);
    Engine::Submission running = engine.Submit(huge);
    while (engine.Stats().running == 0) std::this_thread::yield();
    std::vector<Request> others = NewUsers(5, 20);
    others.push_back(huge);  // Not even the same history waits for those candidates.
    others.back().candidates.resize(3);
    Serve(engine, others);
    running.ticket.Cancel();
    EXPECT_THAT(running.answer.get().status().message(), HasSubstr("cancelled"));
    EXPECT_EQ(cache.Stats().leased_blocks, 0);
  }
}

TEST_F(EngineTest, SlicesChangeNoBitAndStoreEveryBlock) {
  LoadedModel& model = ModelCore::Of(model_)->loaded();
  for (const OffloadCodec codec : {OffloadCodec::kNone, OffloadCodec::kInputs}) {
    const TempFolder ssd;
    Options options = SsdOptions();
    options.ssd_cache_dir = ssd.path();
    options.offload_codec = codec;
    KvCache cache = Open(options);
    Request user = NewRequest(30, 100);
    const auto run_in_slices = [&](KvCache* cached) {
      PreparedRequest prepared = Must(ModelCore::Of(model_)->Prepare(user, &cache));
      const HistoryGroup group = {{&prepared}};
      const Batch batch = {&model.runner(),
                           {&group, 1},
                           cached,
                           std::chrono::steady_clock::now(),
                           /*slice_seconds=*/1e-12};
      EXPECT_OK(
          model.Run(batch, cached ? CachePages(batch) : ScratchPages(batch), std::identity()));
      EXPECT_TRUE(
          LogitsIdentical(prepared.outputs, Must(twin_.forward_nokvcache({&user, 1}))[0].logits));
      return prepared.sources;
    };
    run_in_slices(nullptr);
    run_in_slices(&cache);
    PushToSsd(cache);
    AppendEvents(weights_, 20, random_, user);
    EXPECT_EQ(run_in_slices(&cache), (TokenCounts{.ssd = 56, .computed = 45}));
    PushToSsd(cache);
    EXPECT_EQ(Score({user}, cache).ssd, 96);
  }
}

TEST_F(EngineTest, RetrievalsThatQueueForTheHostGetTheAnswersOfDirectCalls) {
  ModelConfig config = TestConfig();
  config.format = 2;
  config.kind = ModelKind::kRetrieval;
  config.head_sizes.clear();
  const Model model = MakeModel(1, CpuOptions(), config);
  KvCache cache = Must(KvCache::Open(CpuOptions(), model.kv_layout()));
  Engine engine = Must(Engine::Start(model, &cache, CpuOptions()));
  std::vector<Request> requests;
  std::vector<Engine::Submission> submissions;
  for (const int64_t retrieve : {10'000, 0, 10, 1, 0, 5000, 10, 10}) {
    requests.push_back(RandomRequest(WeightsOf(model), 9, retrieve == 0 ? 3 : 0, random_));
    requests.back().retrieve = retrieve;
    submissions.push_back(engine.Submit(requests.back()));
  }
  const std::vector<Answer> direct = Must(model.forward_nokvcache(requests));
  for (size_t i = 0; i < requests.size(); ++i)
    EXPECT_EQ(Must(submissions[i].answer.get()).ranked, direct[i].ranked) << i;
}

TEST_F(EngineTest, ChunksOfOneNewUsersCandidatesComputeTheHistoryOnce) {
  KvCache cache = Open(CpuOptions());
  Engine engine = Start(&cache, CpuOptions());
  const Request user = NewRequest(100);
  EXPECT_EQ(Serve(engine, std::vector(11, user)).computed, 200 + 11);
}

TEST_F(EngineTest, ARequestThatWasQueuedBeforeForgetStoresNothing) {
  KvCache cache = Open(CpuOptions());
  Engine engine = Start(&cache, CpuOptions());
  std::vector<Engine::Submission> submissions;
  for (Request& request : NewUsers(30, 100)) {
    request.user = 7;
    submissions.push_back(engine.Submit(request));
  }
  const auto arrived = std::chrono::steady_clock::now();
  ASSERT_OK(cache.Forget(7));
  Request held_back = NewRequest(100);
  held_back.user = 7;
  engine.Submit(
      held_back, kNoDeadline, [](const Result<Answer>& answer) { EXPECT_OK(answer.status()); },
      arrived);
  engine.Close();
  for (Engine::Submission& submission : submissions) EXPECT_OK(submission.answer.get().status());
  EXPECT_EQ(cache.Stats().blocks.gpu, 0);
}

TEST_F(EngineTest, VersionsShareTiersButNoBlock) {
  const Model other = MakeModel(2);
  const Request user = NewRequest(40);
  const auto computed = [&](const Model& model, KvCache& cache) {
    const Answer answer = Must(model.forward_with_kvcache({&user, 1}, cache))[0];
    EXPECT_TRUE(
        LogitsIdentical(answer.logits, Must(model.forward_nokvcache({&user, 1}))[0].logits));
    EXPECT_OK(cache.Flush());
    return answer.tokens.computed;
  };
  {
    KvCache cache = Open(SsdOptions());
    EXPECT_THAT(Engine::Start(other, &cache, SsdOptions()).status().message(),
                HasSubstr("another model"));
    KvCache shared = Must(cache.Share(other.kv_layout()));
    EXPECT_EQ(computed(model_, cache), 81);
    EXPECT_EQ(computed(other, shared), 81);
    EXPECT_EQ(computed(model_, cache), 1);
    KvLayout wider = other.kv_layout();
    ++wider.num_heads;
    EXPECT_THAT(cache.Share(wider).status().message(), HasSubstr("heads=3"));
  }
  KvCache own = Must(KvCache::Open(SsdOptions(), other.kv_layout()));
  EXPECT_EQ(computed(other, own), 1);
}

}  // namespace
}  // namespace reckv
