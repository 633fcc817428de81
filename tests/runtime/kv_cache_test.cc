// The cache on the real machine: the CPU device, io_uring and files.
#include <atomic>
#include <random>
#include <thread>

#include "tests/support/cache_test.h"

namespace reckv {
namespace {

using std::chrono::milliseconds;
using testing::ElementsAre;
using KvCacheTest = CacheTest;

TEST_F(KvCacheTest, EachTierServesTheWholePagesOfAHistory) {
  const ToyHistory history = HistoryOf(1, 330);
  EXPECT_EQ(Serve(history), (TokenCounts{.computed = 330}));
  EXPECT_EQ(Serve(history), (TokenCounts{.gpu = 320, .computed = 10}));
  Place(history, Tier::kCpu);
  EXPECT_EQ(Serve(history), (TokenCounts{.cpu = 320, .computed = 10}));
  Place(history, Tier::kSsd);
  EXPECT_EQ(Serve(HistoryOf(1, 400)), (TokenCounts{.ssd = 320, .computed = 80}));
  EXPECT_EQ(Serve(HistoryOf(1, 400)), (TokenCounts{.gpu = 384, .computed = 16}));

  ASSERT_OK(cache().Flush());
  const CacheStats counted = stats();
  EXPECT_EQ(counted.requests, 7);
  EXPECT_EQ(counted.blocks.ssd, 12);
  EXPECT_EQ(counted.ssd_bytes_written, 12 * image().image_bytes());
  EXPECT_EQ(counted.bytes_loaded, 2 * 10 * 3 * image().layer_bytes());
  EXPECT_EQ(counted.pinned_blocks, 0);
}

TEST_F(KvCacheTest, PlanHasThePageTablesOfPagedKernels) {
  options.prefix_cache_min_tokens = 0;
  Serve(HistoryOf(1, 40));
  ToyPass pass = Begin({HistoryOf(1, 70), HistoryOf(2, 0), HistoryOf(3, 64)});
  const Plan& plan = pass.step().plan();
  EXPECT_THAT(plan.kv_indptr, ElementsAre(0, 3, 3, 5));
  EXPECT_THAT(plan.kv_last_page_len, ElementsAre(6, 0, 32));
  EXPECT_THAT(plan.compute, ElementsAre(ElementsAre(TokenRange{32, 70}), ElementsAre(),
                                        ElementsAre(TokenRange{0, 64})));
  EXPECT_EQ(plan.sources[0], Source::kGpu);
  EXPECT_FALSE(plan.loading);
  EXPECT_EQ(stats().leased_blocks, 5);
  EXPECT_OK(pass.Finish());
}

TEST_F(KvCacheTest, EditedShortenedAndSlidHistoriesMatchOnlyWhatIsUnchanged) {
  const ToyHistory history = HistoryOf(1, 320);
  Serve(history);
  ToyHistory edited = history;
  ++edited.tokens[170];
  EXPECT_EQ(Serve(edited), (TokenCounts{.gpu = 160, .computed = 160}));
  EXPECT_EQ(Serve(HistoryOf(1, 200)), (TokenCounts{.gpu = 192, .computed = 8}));
  ToyHistory slid = history;
  slid.tokens.erase(slid.tokens.begin(), slid.tokens.begin() + 32);
  EXPECT_EQ(Serve(slid), (TokenCounts{.computed = 288}));
}

TEST_F(KvCacheTest, AVersionInTheOptionsDoesNotHideTheLayouts) {
  options.model_version = "left in the environment";
  Place(HistoryOf(1, 320), Tier::kSsd);
  const auto serve_with = [&](std::string& version, const char* changed) {
    Close();
    const std::string kept = std::exchange(version, changed);
    const TokenCounts tokens = Serve(HistoryOf(1, 320));
    version = kept;
    return tokens;
  };
  EXPECT_EQ(serve_with(layout.model_version, "toy"), (TokenCounts{.ssd = 320}));
  EXPECT_EQ(serve_with(layout.model_version, "retrained"), (TokenCounts{.computed = 320}));
  EXPECT_EQ(serve_with(options.model_version, "next"), (TokenCounts{.computed = 320}));
}

TEST_F(KvCacheTest, HistoryUnderTheFloorIsNeitherStoredNorLookedUp) {
  EXPECT_EQ(Serve(HistoryOf(1, 127)), (TokenCounts{.computed = 127}));
  EXPECT_EQ(stats().blocks.gpu, 0);
  Serve(HistoryOf(1, 128));
  EXPECT_EQ(Serve(HistoryOf(1, 128)), (TokenCounts{.gpu = 128}));
  EXPECT_EQ(Serve(HistoryOf(1, 127)), (TokenCounts{.computed = 127}));
  EXPECT_EQ(stats().misses_short_prefix, 2);
  EXPECT_EQ(stats().misses_short_lcp, 0);
}

TEST_F(KvCacheTest, MatchUnderTheFloorIsRecomputed) {
  Serve(HistoryOf(1, 320));
  ToyHistory forked = HistoryOf(1, 320);
  ++forked.tokens[100];
  EXPECT_EQ(Serve(forked), (TokenCounts{.computed = 320}));
  EXPECT_EQ(stats().misses_short_lcp, 1);
  EXPECT_EQ(stats().blocks.gpu, 17);
}

TEST_F(KvCacheTest, BlocksBehindAHoleCountUnlessOnlyAPrefixIsWanted) {
  options.share_prefixes = true;
  const ToyHistory history = HistoryOf(1, 320);
  Serve({.user = 2, .tokens = HistoryOf(1, 128).tokens});
  Serve({.user = 3, .tokens = HistoryOf(1, 192).tokens});
  Serve(history);
  for (const Tier tier : {Tier::kGpu, Tier::kCpu, Tier::kSsd}) ASSERT_OK(cache().Evict(tier, 3));

  EXPECT_THAT(Begin({history}, {.prefix_only = true}).step().plan().compute[0],
              ElementsAre(TokenRange{128, 320}));
  ToyPass pass = Begin({history});
  EXPECT_THAT(pass.step().plan().compute[0], ElementsAre(TokenRange{128, 192}));
  EXPECT_OK(pass.Finish());
}

TEST_F(KvCacheTest, MembersOfABatchKeepEachOthersPages) {
  Size(16, 0, 0);
  Serve(HistoryOf(1, 256));
  Serve(HistoryOf(2, 256));
  // User 1 is next to be evicted, and comes after a user who needs every other page.
  ToyPass pass = Begin({HistoryOf(3, 256), HistoryOf(1, 256)});
  EXPECT_OK(pass.Finish());
  EXPECT_EQ(pass.tokens(), (TokenCounts{.gpu = 256, .computed = 256}));
}

TEST_F(KvCacheTest, SameUserTwiceSharesLoadsAndTheFirstCommitWins) {
  Place(HistoryOf(1, 256), Tier::kSsd);
  ToyPass pass = Begin({HistoryOf(1, 320), HistoryOf(1, 320)});
  EXPECT_OK(pass.Finish());
  EXPECT_EQ(pass.tokens(), (TokenCounts{.ssd = 512, .computed = 128}));
  EXPECT_EQ(stats().ssd_bytes_read, 8 * image().image_bytes());
  EXPECT_EQ(stats().blocks.gpu, 10);
}

TEST_F(KvCacheTest, BlockIsInvisibleUntilCommittedAndACancelLeavesNothing) {
  {
    ToyPass cancelled = Begin({HistoryOf(1, 256)});
    ASSERT_OK(cancelled.RunLayer());
    EXPECT_EQ(Begin({HistoryOf(1, 256)}).tokens(), (TokenCounts{.computed = 256}));
  }
  EXPECT_EQ(stats().blocks.gpu, 0);
  EXPECT_EQ(stats().leased_blocks, 0);
  EXPECT_EQ(stats().pinned_blocks, 0);
}

TEST_F(KvCacheTest, FullPoolMakesBeginWaitHoldingNothing) {
  Size(10, 0, 0);
  ToyPass too_large(layout, {HistoryOf(1, 321)});
  EXPECT_TRUE(Fails(too_large.Begin(cache()), StatusCode::kResourceExhausted, "needs 11 pages"));

  ToyPass holder = Begin({HistoryOf(1, 256)});
  ToyPass waiter(layout, {HistoryOf(2, 256)});
  EXPECT_TRUE(Fails(waiter.Begin(cache(), {.max_wait = milliseconds(5)}),
                    StatusCode::kResourceExhausted, "in time"));
  EXPECT_EQ(stats().pinned_blocks, 8);

  std::thread finisher([&] { EXPECT_OK(holder.Finish()); });
  EXPECT_OK(waiter.Begin(cache(), {.max_wait = std::chrono::minutes(1)}));
  finisher.join();
}

TEST_F(KvCacheTest, EveryTierEvictsItsLeastRecentlyUsed) {
  Size(8, 16, 24);
  for (const UserId user : {1, 2, 3, 4, 5, 6, 1, 7}) Place(HistoryOf(user, 128), Tier::kGpu);
  const auto look = [&](UserId user) { return Begin({HistoryOf(user, 128)}).tokens(); };
  EXPECT_EQ(look(1), (TokenCounts{.gpu = 128}));
  EXPECT_EQ(look(5), (TokenCounts{.cpu = 128}));
  EXPECT_EQ(look(3), (TokenCounts{.ssd = 128}));
  EXPECT_EQ(look(2), (TokenCounts{.computed = 128}));
}

TEST_F(KvCacheTest, HistoryLargerThanTheHostTierStreamsBothWays) {
  for (const int host_blocks : {0, 1, 3}) {
    Close();
    Size(64, host_blocks, 256);
    const ToyHistory history = HistoryOf(host_blocks, 2048);
    Place(history, Tier::kSsd);
    EXPECT_EQ(Serve(history), (TokenCounts{.ssd = 2048})) << host_blocks;
    EXPECT_EQ(stats().replans, 0);
  }
}

TEST_F(KvCacheTest, AnyGeometryWorksWithDirectIoOnBothEngines) {
  int round = 0;
  for (const IoEngineKind engine : {IoEngineKind::kAuto, IoEngineKind::kThreads}) {
    for (const auto& [page_size, layers, head_dim] :
         {std::array{1, 1, 1}, {7, 5, 13}, {3, 600, 3}, {64, 3, 301}}) {
      Close();
      layout = {layers, 3, head_dim, DType::kFp32, "toy"};
      options.page_size = page_size;
      options.io_engine = engine;
      options.ssd_cache_dir = folder.path() / std::to_string(++round);
      Size(140, 140, 140);
      const ToyHistory history = HistoryOf(1, 135);
      Place(history, Tier::kSsd);
      EXPECT_EQ(Serve(history).ssd, 135 / page_size * page_size);
      EXPECT_EQ(stats().io_errors, 0);
    }
  }
  EXPECT_EQ(stats().io_engine, "threads");
}

TEST_F(KvCacheTest, StepIsCheckedForMisuse) {
  Place(HistoryOf(1, 256), Tier::kCpu);
  ToyPass pass = Begin({HistoryOf(1, 300)});
  EXPECT_TRUE(Fails(pass.step().WaitLayer(3), StatusCode::kInvalidArgument, "from 0 to 2"));
  EXPECT_TRUE(Fails(pass.step().Commit(), StatusCode::kInvalidArgument, "call WaitLayer"));
  EXPECT_OK(pass.Finish());
  EXPECT_TRUE(Fails(pass.step().Commit(), StatusCode::kInvalidArgument, "has been committed"));
}

TEST_F(KvCacheTest, StepOutlivesItsCache) {
  Place(HistoryOf(1, 256), Tier::kSsd);
  ToyPass pass = Begin({HistoryOf(1, 300)});
  Close();
  EXPECT_OK(pass.Finish());
}

TEST_F(KvCacheTest, OpenNamesWhatIsWrong) {
  const auto refused = [&](auto change, std::string_view text) {
    Options changed = options;
    KvLayout changed_layout = layout;
    change(changed, changed_layout);
    return Fails(KvCache::Open(changed, changed_layout), StatusCode::kInvalidArgument, text);
  };
  const std::string file = folder.Write("file", "");
  EXPECT_TRUE(refused([](Options& o, KvLayout&) { o.gpu_cache_gb = 0; }, "gpu_cache_gb is 0"));
  EXPECT_TRUE(refused([](Options& o, KvLayout&) { o.gpu_cache_gb = 9e3; }, "gpu_cache_gb is 9000"));
  EXPECT_TRUE(refused([](Options& o, KvLayout&) { o.cpu_cache_gb = 9e3; }, "cpu_cache_gb is 9000"));
  EXPECT_TRUE(refused([](Options& o, KvLayout&) { o.ssd_cache_gb = 1e-9; }, "too small"));
  EXPECT_TRUE(refused([](Options& o, KvLayout&) { o.ssd_cache_gb = 1e6; }, "ssd_cache_gb"));
  EXPECT_TRUE(refused([&](Options& o, KvLayout&) { o.ssd_cache_dir = file + "/x"; }, "file/x"));
  EXPECT_TRUE(refused([](Options& o, KvLayout&) { o.device = "cuda:0,0"; }, "distinct"));
  EXPECT_TRUE(refused([](Options&, KvLayout& l) { l.num_heads = 0; }, "0 heads"));
  EXPECT_TRUE(refused([](Options&, KvLayout& l) { l.head_dim = 1 << 30; }, "above the limit"));
  EXPECT_TRUE(refused([](Options&, KvLayout& l) { l.model_version = ""; }, "model_version"));
}

// RECKV_SOAK_SECONDS turns this into a soak test, which also watches for leaks.
TEST_F(KvCacheTest, EightThreadsOnTiersThatThrash) {
  const char* const soak = std::getenv("RECKV_SOAK_SECONDS");
  const Time end = std::chrono::steady_clock::now() + FromSeconds(soak ? std::atof(soak) : 0);
  options.restore = Restore::kAuto;
  options.ssd_cache_dir = (folder.path() / "a").string() + ";" + (folder.path() / "b").string();
  Size(48, 24, 96);
  KvCache& shared = cache();

  const auto work = [&](uint64_t seed) {
    std::mt19937_64 random(seed);
    for (int i = 0; i < 150; ++i) {
      const ToyHistory history = HistoryOf(static_cast<UserId>(random() % 16), random() % 400);
      const uint64_t choice = random() % 40;
      if (choice == 0) Must(shared.Forget(history.user));
      if (choice == 1) Must(shared.Flush());
      if (choice < 5) Must(shared.Evict(static_cast<Tier>(random() % 3), history.user));
      if (choice > 30) shared.Prefetch({history.user, history.tokens});
      ToyPass pass(layout, {history});
      // Half of the steps name no cost, and so load however slow this machine's disk is.
      BeginOptions begin = {.max_wait = std::chrono::minutes(1)};
      if (i % 2 == 0) begin.cost = ComputeCost{.seconds_per_token = 1e-6 * (choice % 8)};
      ASSERT_OK(pass.Begin(shared, begin));
      const Status status = choice % 10 == 9 ? pass.RunLayer() : pass.Finish();
      EXPECT_TRUE(status.ok() || status.code() == StatusCode::kResourceExhausted);
    }
  };
  const auto footprint = [] {
    uint64_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages >> pages;
    const std::filesystem::directory_iterator descriptors("/proc/self/fd");
    return std::pair(pages, std::distance(descriptors, {}));
  };

  std::vector<std::pair<uint64_t, ptrdiff_t>> footprints;
  do {
    std::vector<std::jthread> threads;
    for (size_t i = 0; i < 8; ++i) threads.emplace_back(work, footprints.size() * 8 + i);
    threads.clear();
    footprints.push_back(footprint());
  } while (std::chrono::steady_clock::now() < end);

  if (soak != nullptr) {
    const auto [warm_pages, warm_descriptors] = footprints[footprints.size() / 10];
    EXPECT_LE(footprints.back().first, warm_pages + warm_pages / 10);
    EXPECT_EQ(footprints.back().second, warm_descriptors);
    std::cout << stats().requests << " requests; resident pages " << warm_pages << " then "
              << footprints.back().first << "; descriptors " << warm_descriptors << " then "
              << footprints.back().second << "\n";
  }
  EXPECT_EQ(stats().leased_blocks, 0);
  EXPECT_GT(stats().tokens.ssd, 0);
  EXPECT_EQ(stats().corrupt_blocks + stats().io_errors, 0);
}

}  // namespace
}  // namespace reckv
