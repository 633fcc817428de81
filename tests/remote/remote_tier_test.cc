// The remote tier on one server.
#include <atomic>
#include <csignal>
#include <thread>

#include "tests/remote/remote_test.h"

namespace reckv {
namespace {

using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using testing::SizeIs;

class RemoteTierTest : public RemoteTest {
 protected:
  void SetUp() override {
    RemoteTest::SetUp();
    if (IsSkipped()) return;
    server_ = std::make_unique<RedisServer>();
    options.remote_url = "redis://" + server().address();
  }
  ~RemoteTierTest() override { Close(); }

  RedisServer& server() { return *server_; }
  int64_t Calls(const std::string& name) { return server().Info("cmdstat_" + name + ":calls="); }

 private:
  std::unique_ptr<RedisServer> server_;
};

TEST_F(RemoteTierTest, AnotherCacheHitsAndOnlyNewBlocksTravel) {
  Share(HistoryOf(7, 512));
  EXPECT_EQ(Serve(history), (TokenCounts{.remote = 512, .computed = 512}));
  ASSERT_OK(cache().Flush());
  EXPECT_EQ(stats().remote_bytes_read, 16 * image().image_bytes());
  EXPECT_EQ(Calls("set"), 32);

  const int64_t reads = Calls("getrange");
  EXPECT_EQ(Serve(history), (TokenCounts{.gpu = 1024}));
  ASSERT_OK(cache().Evict(Tier::kGpu));
  EXPECT_EQ(Serve(history), (TokenCounts{.cpu = 1024}));
  ASSERT_OK(cache().Flush());
  EXPECT_EQ(Calls("getrange"), reads);
  EXPECT_EQ(ServeCold(history), (TokenCounts{.remote = 1024}));
  EXPECT_EQ(stats().pinned_blocks, 0);
}

TEST_F(RemoteTierTest, LargeBlocksStreamThroughLittleHostMemoryBesideAnSsd) {
  layout.head_dim = 512;  // A read for each layer.
  for (const int host_blocks : {0, 3}) {
    Size(64, host_blocks, 64);
    const ToyHistory own = HistoryOf(host_blocks, 512);
    Serve(own);
    ASSERT_OK(cache().Flush());
    EXPECT_EQ(ServeCold(own), (TokenCounts{.remote = 512})) << host_blocks;
    EXPECT_EQ(stats().corrupt_blocks, 0);
    Close();
  }
}

TEST_F(RemoteTierTest, OtherWeightsAndOtherNamespacesMiss) {
  Share(history);
  layout.model_version = "retrained";
  EXPECT_EQ(Serve(history), (TokenCounts{.computed = 1024}));
  Close();
  options.cache_namespace = "another tenant";
  EXPECT_EQ(Serve(history), (TokenCounts{.computed = 1024}));
}

TEST_F(RemoteTierTest, AValueServesOnlyItsWriterUnlessPrefixesAreShared) {
  const ToyHistory twin = {8, history.tokens};
  options.share_prefixes = true;
  Share(history);
  EXPECT_EQ(Serve(twin), (TokenCounts{.remote = 1024}));
  Close();

  options.share_prefixes = false;
  EXPECT_EQ(Serve(history), (TokenCounts{.remote = 1024}));
  EXPECT_EQ(Serve(twin), (TokenCounts{.computed = 1024}));
  ASSERT_OK(cache().Flush());
  EXPECT_THAT(server().Keys(), SizeIs(2 * 32));
  EXPECT_EQ(ServeCold({9, history.tokens}), (TokenCounts{.computed = 1024}));
  ASSERT_OK(ForgetStoredUsers(options, {&history.user, 1}));
  EXPECT_EQ(ServeCold(history), (TokenCounts{.computed = 1024}));
  EXPECT_EQ(ServeCold(twin), (TokenCounts{.remote = 1024}));
  EXPECT_EQ(stats().corrupt_blocks, 0);
}

TEST_F(RemoteTierTest, CachesOfTwoShapesCountEachErasedBlockOnce) {
  Serve(history);
  options.page_size = 64;
  KvCache other = OpenReplica();
  ServeOn(other, history);
  const std::vector<KvCache*> both = {&cache(), &other};
  for (KvCache* const one : both) ASSERT_OK(one->Flush());
  uint64_t erased = 0;
  ASSERT_OK(KvCache::ForgetUsers(both, {&history.user, 1}, {&erased, 1}));
  EXPECT_EQ(erased, 32 + 16);
}

TEST_F(RemoteTierTest, PrefetchBringsBlocksToTheHost) {
  Share(history);
  cache().Prefetch({history.user, history.tokens});
  ASSERT_OK(cache().Flush());
  EXPECT_EQ(stats().prefetched_blocks, 32);
  EXPECT_EQ(Serve(history), (TokenCounts{.cpu = 1024}));
}

TEST_F(RemoteTierTest, ThePlannerLoadsOnlyWhatIsDearerToCompute) {
  Share(history);
  options.restore = Restore::kAuto;
  EXPECT_EQ(Serve(history, {.cost = ComputeCost{1}}), (TokenCounts{.remote = 1024}));
  EXPECT_EQ(ServeCold(history, {.cost = ComputeCost{1e-12}}), (TokenCounts{.computed = 1024}));
}

TEST_F(RemoteTierTest, ValuesExpire) {
  options.remote_ttl_s = 1000;
  Share(history);
  ASSERT_THAT(server().Keys(), SizeIs(32));
  for (const std::string& key : server().Keys()) {
    EXPECT_NEAR(std::stoi(server().Text({"TTL", key})), 950, 50);
  }
}

TEST_F(RemoteTierTest, DamagedValuesAreRecomputedAndReplaced) {
  layout.head_dim = 512;
  Size(64, 128, 0);
  const ToyHistory small = HistoryOf(7, 512);
  Share(small);
  const RedisServer::Words keys = server().Keys();
  const auto cut = [&](int i, uint64_t size) {
    server().Call({"SET", keys[i], server().Text({"GET", keys[i]}).substr(0, size)});
  };
  server().Call({"SETRANGE", keys[0], "20", "in the header"});
  server().Call({"SETRANGE", keys[1], std::to_string(image().LayerOffset(2)), "in a layer"});
  cut(2, 0);
  cut(3, 10);
  cut(4, image().ReadEnd(1));
  cut(5, image().image_bytes() - 5000);
  server().Call({"SET", keys[6], server().Text({"GET", keys[15]})});
  server().Call({"DEL", keys[7]});
  server().Call({"LPUSH", keys[7], "not a string"});

  EXPECT_GE(Serve(small).computed, 8 * 32);
  EXPECT_GE(stats().corrupt_blocks, 5);
  // A step that gives up on all its loads may not get to see every fault.
  for (int pass = 0; pass < 3; ++pass) {
    ASSERT_OK(cache().Flush());
    ServeCold(small);
  }
  EXPECT_EQ(ServeCold(small), (TokenCounts{.remote = 512}));
}

TEST_F(RemoteTierTest, APausedServerCostsOneTimeoutAndComesBack) {
  Share(history);
  options.load_timeout_ms = 500;
  cache();
  server().Signal(SIGSTOP);
  EXPECT_EQ(Serve(history), (TokenCounts{.computed = 1024}));
  AwaitServersDown(1);
  const CacheStats first = stats();
  EXPECT_LE(first.load_timeouts, 1);
  for (UserId user = 1; user < 4; ++user) Serve(HistoryOf(user, 256));
  EXPECT_OK(cache().Flush());
  EXPECT_EQ(stats().load_timeouts, first.load_timeouts);
  EXPECT_EQ(stats().stall_us, 0);
  EXPECT_TRUE(Fails(cache().Forget(1), StatusCode::kUnavailable, server().address()));

  server().Signal(SIGCONT);
  Eventually("hit again", [&] { return ServeCold(history).remote == 1024; });
  Close();
  EXPECT_THAT(log, HasSubstr("is back in service"));
}

TEST_F(RemoteTierTest, ARestartedServerIsFilledAgainFromWhatIsInUse) {
  Place(history, Tier::kGpu);
  server().Kill();
  AwaitServersDown(1);
  server().Start();
  AwaitServersDown(0);
  EXPECT_EQ(Serve(history), (TokenCounts{.gpu = 1024}));
  Eventually("wrote again", [&] { return server().Keys().size() == 32; });
}

TEST_F(RemoteTierTest, OpensWhileTheServerIsDown) {
  server().Kill();
  EXPECT_EQ(Serve(history), (TokenCounts{.computed = 1024}));
  EXPECT_OK(cache().Flush());
  EXPECT_EQ(stats().remote_servers_down, 1);
  EXPECT_TRUE(Fails(cache().Forget(8), StatusCode::kUnavailable, "may remain in the remote tier"));
  server().Start();
  EXPECT_OK(cache().Forget(8));
  ASSERT_OK(cache().Flush());
  EXPECT_EQ(ServeCold(history), (TokenCounts{.remote = 1024}));
}

// The real store, whose loads then trickle in: always some progress, and never done in time.
class TricklingStore final : public RemoteStore {
 public:
  TricklingStore(std::unique_ptr<RemoteStore> real, std::shared_ptr<Doorbell> doorbell)
      : real_(std::move(real)), ticker_([doorbell = std::move(doorbell), this](const auto& stop) {
          for (; !stop.stop_requested(); doorbell->Ring()) {
            std::this_thread::sleep_for(std::chrono::milliseconds(100));
            due_ = true;
          }
        }) {}

  void Submit(std::span<const RemoteRequest> requests) override {
    for (const RemoteRequest& request : requests) {
      if (request.queue == RemoteRequest::Queue::kLoad) {
        held_.push_back(request);
      } else {
        real_->Submit({&request, 1});
      }
    }
  }
  void Reap(std::vector<RemoteCompletion>& completions) override {
    if (due_.exchange(false) && !held_.empty()) {
      real_->Submit({&held_.front(), 1});
      held_.pop_front();
    }
    real_->Reap(completions);
  }
  bool Reaches(const BlockKey& key) const override { return real_->Reaches(key); }
  bool Accepts(const BlockKey& key) const override { return real_->Accepts(key); }
  void ReportTimeout(const BlockKey& key) override { real_->ReportTimeout(key); }
  size_t nodes_down() const override { return real_->nodes_down(); }
  uint64_t outages() const override { return real_->outages(); }
  Status EraseIf(size_t bytes, const HeadTest& test) override {
    return real_->EraseIf(bytes, test);
  }

 private:
  std::unique_ptr<RemoteStore> real_;
  std::deque<RemoteRequest> held_;
  std::atomic<bool> due_ = false;
  std::jthread ticker_;
};

TEST_F(RemoteTierTest, ASlowServerCostsOneTimeoutAndIsShunned) {
  Share(history);
  options.load_timeout_ms = 600;
  Platform platform = Must(Platform::For(options));
  platform.open_remote_store = [](const RemoteSetup& setup) {
    return Result<std::unique_ptr<RemoteStore>>(
        std::make_unique<TricklingStore>(Must(OpenRedisStore(setup)), setup.doorbell));
  };
  {
    KvCache slow = Must(CacheCore::Open(options, layout, platform));
    EXPECT_GE(ServeOn(slow, history).computed, 512);
    EXPECT_EQ(slow.Stats().load_timeouts, 1);
    Eventually("shunned it", [&] { return slow.Stats().remote_servers_down == 1; });
  }
  EXPECT_THAT(log, HasSubstr("kept a request waiting"));
}

TEST_F(RemoteTierTest, AFullServerLosesOnlyHits) {
  for (const std::string policy : {"noeviction", "allkeys-lru"}) {
    server().Call({"FLUSHALL"});
    const int64_t limit = server().Info("used_memory:") + 100 * image().image_bytes();
    server().Call(
        {"CONFIG", "SET", "maxmemory-policy", policy, "maxmemory", std::to_string(limit)});
    for (UserId user = 0; user < 8; ++user) Place(HistoryOf(user, 1024), Tier::kSsd);
    uint64_t hits = 0;
    for (UserId user = 7; user >= 0; --user) hits += ServeCold(HistoryOf(user, 1024)).remote;
    EXPECT_GT(hits, 0) << policy;
    EXPECT_LT(hits, 8 * 1024) << policy;
    EXPECT_EQ(stats().remote_errors > 0, policy == "noeviction");
    EXPECT_EQ(stats().load_timeouts + stats().corrupt_blocks + stats().remote_servers_down, 0);
    for (UserId user = 0; user < 8; ++user) EXPECT_OK(cache().Forget(user));
    EXPECT_THAT(server().Keys(), IsEmpty());
    Close();
  }
  EXPECT_GT(server().Info("evicted_keys:"), 0);
  EXPECT_THAT(log, HasSubstr("OOM"));
}

TEST_F(RemoteTierTest, ForgetFindsWhatAnyCacheWroteWhateverWasEvicted) {
  Share(history);
  const RedisServer::Words first = server().Keys();
  for (size_t i = 0; i < first.size(); i += 2) server().Call({"DEL", first[i]});
  server().Call({"SETRANGE", first[1], "32", "an owner"});
  layout.num_layers = 40;  // Another model, whose headers are longer.
  Size(64, 128, 0);
  Share(HistoryOf(7, 128));
  Share(HistoryOf(8, 128));
  layout.num_layers = 3;
  Share(HistoryOf(8, 256));
  server().Call({"SET", "not ours", "x"});
  options.cache_namespace = "another tenant";
  Share(HistoryOf(7, 512));
  options.cache_namespace = "";

  ASSERT_OK(cache().Forget(7));
  EXPECT_THAT(server().Keys(), SizeIs(4 + 8 + 1));
  EXPECT_EQ(Serve(history), (TokenCounts{.computed = 1024}));
  EXPECT_EQ(Serve(HistoryOf(8, 256)), (TokenCounts{.remote = 256}));
}

TEST_F(RemoteTierTest, ForgetWinsAgainstWritesLoadsAndPrefetchesUnderWay) {
  for (int round = 0; round < 30; ++round) {
    Serve(history);
    std::optional<ToyPass> loading;
    if (round % 3 > 0) {
      DropLocalCopies();
      if (round % 3 == 1) cache().Prefetch({history.user, history.tokens});
      if (round % 3 == 2) loading = Begin({history});
    }
    ASSERT_OK(cache().Forget(history.user));
    if (loading) {
      ASSERT_OK(loading->Finish());
    }
    ASSERT_OK(cache().Flush());
    ASSERT_THAT(server().Keys(), IsEmpty()) << round;
    ASSERT_EQ(stats().blocks.gpu + stats().blocks.cpu, 0) << round;
  }
}

TEST_F(RemoteTierTest, PasswordsAreCheckedAtOpenAndNeverShown) {
  server().RequirePassword("s3cret/@:%");
  server().Call({"ACL", "SETUSER", "ranker", "on", ">s3cret", "~reckv:*", "+@all"});
  const auto open = [&](const std::string& credentials) {
    options.remote_url = "redis://" + credentials + server().address();
    return TryOpen().status();
  };
  EXPECT_TRUE(Fails(open(""), StatusCode::kInvalidArgument, "wants a password"));
  const Status wrong = open(":s3cret-not@");
  EXPECT_TRUE(Fails(wrong, StatusCode::kInvalidArgument, "refused the password"));
  for (const char* right : {":s3cret/@:%@", ":s3cret%2F%40%3a%25@", "ranker:s3cret@"}) {
    ASSERT_OK(open(right));
    Share(history);
    EXPECT_EQ(Serve(history), (TokenCounts{.remote = 1024})) << right;
    Close();
  }
  EXPECT_THAT(log + wrong.message(), Not(HasSubstr("s3cret")));
}

TEST_F(RemoteTierTest, RefusesSeveralServersThatAreNoCluster) {
  const RedisServer other;
  options.remote_url += "," + other.address();
  EXPECT_TRUE(Fails(TryOpen(), StatusCode::kInvalidArgument, "is not in cluster mode"));
}

// Only parsed: nothing connects to these.
TEST(RemoteUrlTest, IsCheckedAndDescribedWithoutItsPassword) {
  Options options;
  for (const char* bad :
       {"s3cret", "https://:s3cret@a.invalid:1",
        "rediss://a.invalid?ssl_ca_certs=c?password=s3cret", "unix://:s3cret@relative.sock",
        "unix:///a.sock?password=s3cret", "rediss://:s3cret@a.invalid?ssl_cert_reqs=none",
        "rediss://:s3cret@a.invalid?ssl_keyfile=k", "redis://:s3cret@a.invalid?ssl_ca_certs=c",
        "redis://:s3cret", "redis://u:s3cret", "redis://:s3cret@",
        "redis://:s3cret@a.invalid:65536", "redis://:s3cret@a.invalid:1,",
        "redis://:s3cret@a.invalid:1/2", "redis://a.invalid:1?password=s3cret",
        "redis://:s3cret@[::1", "redis://:s3cret\n@a.invalid:1"}) {
    const Status status = options.Set("remote_url", bad);
    EXPECT_TRUE(Fails(status, StatusCode::kInvalidArgument, "remote_url")) << bad;
    EXPECT_THAT(status.message() + Options{.remote_url = bad}.Validate().message(),
                Not(HasSubstr("s3cret")));
  }
  ASSERT_OK(options.Set("remote_url", "redis://:s3cret@a.invalid:1, [2001:db8::1]:2/0"));
  const std::vector<OptionInfo> described = DescribeOptions(options);
  EXPECT_EQ(
      std::get<std::string>(std::ranges::find(described, "remote_url", &OptionInfo::name)->value),
      "redis://***@a.invalid:1, [2001:db8::1]:2/0");
}

}  // namespace
}  // namespace reckv
