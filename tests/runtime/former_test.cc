// Blocks that were stored before the caller changed how it names weights and tokens.
#include "tests/support/cache_test.h"

namespace reckv {
namespace {

class FormerTest : public CacheTest {
 protected:
  FormerTest() { machine.emplace(/*seed=*/1); }

  void UseRemoteTierAlone() {
    options.remote_url = "redis://store.invalid";
    options.ssd_cache_gb = 0;
  }
  // Stores histories as a release did, under content keys, and goes on under new names.
  void StoreAndUpgrade(const std::vector<ToyHistory>& histories) {
    const bool shares = std::exchange(options.share_prefixes, true);
    for (const ToyHistory& stored : histories) {
      ServeToy(stored, /*renamed=*/false);
      Must(cache().Flush());
    }
    Close();
    options.share_prefixes = shares;
    layout.model_version = "trunk";
  }
  TokenCounts ServeToy(const ToyHistory& served, bool renamed = true) {
    KvLayout weights = layout;
    weights.model_version = "toy";
    ToyPass pass(weights, {served});
    if (renamed) pass.Rename();
    if (RoundingOf(options.offload_codec) != OffloadCodec::kNone) pass.SuitCodecs();
    Must(pass.Begin(cache()));
    Must(pass.Finish());
    return pass.tokens();
  }
  // `history` under its new name. It counts in `asked` how often the former one is wanted.
  History Named(const std::string& former_version = "toy") {
    History named = WithFormerName(renamed_, former_version);
    named.former = [this, former = named.former] {
      ++asked;
      return former();
    };
    return named;
  }
  TokenCounts PlanOf(const History& named) {
    return Must(cache().Begin({&named, 1})).plan().tokens[0];
  }

  const ToyHistory history = HistoryOf(7, 256);
  int asked = 0;

 private:
  const ToyHistory renamed_ = Renamed(history);
};

class FormerSourceTest : public FormerTest,
                         public testing::WithParamInterface<std::tuple<bool, OffloadCodec, int>> {};
INSTANTIATE_TEST_SUITE_P(RemoteCodecHost, FormerSourceTest,
                         testing::Combine(testing::Bool(),
                                          testing::Values(OffloadCodec::kNone, OffloadCodec::kInt4,
                                                          OffloadCodec::kInputs),
                                          testing::Values(0, 128)));

TEST_P(FormerSourceTest, OldBlocksAndNewOnesServeOneHistoryAcrossRestarts) {
  const auto [remote, codec, host_blocks] = GetParam();
  layout.dtype = DType::kFp32;
  layout.inputs.width = layout.head_dim;
  options.offload_codec = codec;
  Size(64, host_blocks, 256);
  if (remote) UseRemoteTierAlone();
  StoreAndUpgrade({history});
  for (const uint64_t stored : {256, 384}) {
    const TokenCounts tokens = ServeToy(HistoryOf(7, 384));
    EXPECT_EQ(remote ? tokens.remote : tokens.ssd, stored);
    EXPECT_EQ(ServeToy(HistoryOf(7, 384)).gpu, 384);
    Must(cache().Flush());
    EXPECT_EQ(stats().corrupt_blocks, 0);
    Close();
  }
  Must(cache().Forget(7));
  EXPECT_EQ(ServeToy(history).computed, 256);
}

TEST_F(FormerTest, ServeOnlyTheirUserAndTheirModel) {
  StoreAndUpgrade({history});
  EXPECT_EQ(ServeToy({8, history.tokens}).computed, 256);
  EXPECT_EQ(PlanOf(Named("another head")).computed, 256);
  EXPECT_EQ(PlanOf(Named("")).computed, 256);
  History miscounted = Named();
  miscounted.former = [] { return FormerName{"toy", HistoryOf(7, 512).tokens}; };
  EXPECT_EQ(PlanOf(miscounted).computed, 256);
  EXPECT_EQ(PlanOf(Named()).ssd, 256);
}

// The option may stand for what a token means, as it does for a stack whose tables are retrained.
TEST_F(FormerTest, ANewModelVersionOptionMissesThemToo) {
  StoreAndUpgrade({history});
  options.model_version = "retrained";
  EXPECT_EQ(PlanOf(Named()).computed, 256);
}

TEST_F(FormerTest, ASparePrefetchDoesNotPutThemInLineForEviction) {
  Size(8, 64, 32);
  StoreAndUpgrade({HistoryOf(0, 256), HistoryOf(1, 256), HistoryOf(2, 256), history});
  cache().PrefetchSpare(Named());
  machine->Run(std::chrono::milliseconds(20));
  ServeToy(HistoryOf(9, 256));
  machine->Run(std::chrono::milliseconds(20));
  Must(cache().Evict(Tier::kCpu));
  Close();
  EXPECT_EQ(PlanOf(Named()).ssd, 256);
}

TEST_F(FormerTest, TheNameIsAskedForOnlyIfItMayHelp) {
  EXPECT_EQ(PlanOf(Named()).computed, 256);
  EXPECT_EQ(asked, 0);
  StoreAndUpgrade({history});
  EXPECT_THAT(Must(cache().Peek(Named())),
              testing::Each(testing::Field(&BlockPresence::below, true)));
  EXPECT_EQ(asked, 1);
  ServeToy(history);
  EXPECT_EQ(PlanOf(Named()).gpu, 256);
  Must(cache().Flush());
  Close();
  EXPECT_EQ(PlanOf(Named()).ssd, 256);
  EXPECT_EQ(asked, 1);
}

TEST_F(FormerTest, BlocksBeforeAWindowAreNotLookedFor) {
  options.prefix_cache_min_tokens = 0;
  StoreAndUpgrade({history});
  History named = Named();
  named.window = 40;
  cache().Prefetch(named);
  Must(cache().Flush());
  EXPECT_EQ(PlanOf(named), (TokenCounts{.cpu = 64}));
  EXPECT_EQ(asked, 1);
}

TEST_F(FormerTest, PrefetchFindsThemOnDiskAndInTheStore) {
  for (const bool remote : {false, true}) {
    layout.model_version = "toy";
    if (remote) UseRemoteTierAlone();
    StoreAndUpgrade({history});
    cache().Prefetch(Named());
    Must(cache().Flush());
    EXPECT_EQ(ServeToy(history).cpu, 256);
    Close();
  }
}

TEST_F(FormerTest, AFullDiskLosesNobodyWhileItsBlocksAreRenamed) {
  Size(8, 16, 32);
  StoreAndUpgrade({HistoryOf(0, 256), HistoryOf(1, 256), HistoryOf(2, 256), HistoryOf(3, 256)});
  for (const UserId user : {3, 0, 2, 1}) {
    EXPECT_EQ(ServeToy(HistoryOf(user, 256)).ssd, 256) << user;
    Must(cache().Flush());
  }
}

TEST_F(FormerTest, ADamagedOneIsComputed) {
  StoreAndUpgrade({history});
  FlipByte(kDataFileName, LayerOffset(/*slot=*/2, /*layer=*/1));
  EXPECT_EQ(ServeToy(history), (TokenCounts{.ssd = 224, .computed = 32}));
  EXPECT_EQ(stats().corrupt_blocks, 1);
}

TEST_F(FormerTest, ASharedOneStaysItsWriters) {
  options.share_prefixes = true;
  StoreAndUpgrade({history});
  EXPECT_EQ(ServeToy({8, history.tokens}).ssd, 256);
  Must(cache().Flush());
  Must(cache().Forget(7));
  EXPECT_FALSE(HasBytesOf(folder.path(), 7));
  EXPECT_EQ(ServeToy({8, history.tokens}).computed, 256);
}

TEST_F(FormerTest, ForgetWritersReachesThem) {
  options.share_prefixes = true;
  StoreAndUpgrade({{8, history.tokens}});
  Must(cache().ForgetWriters(Named()));
  EXPECT_EQ(ServeToy(history).computed, 256);
}

}  // namespace
}  // namespace reckv
