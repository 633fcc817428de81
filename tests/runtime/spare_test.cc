// Steps that work ahead of requests: what they count as, whom they yield to, and what they evict.
#include "tests/runtime/versions_test.h"

namespace reckv {
namespace {

using std::chrono::milliseconds;

class SpareTest : public VersionsTest {
 protected:
  SpareTest() { Size(64, 0, 0); }
  void TearDown() override {
    machine->uploads_hang = false;
    machine->on_copy = nullptr;
    machine->while_waiting = nullptr;
  }

  void WorkAhead(UserId user) {
    for (const size_t tokens : {128, 192, 256}) Serve(HistoryOf(user, tokens), {.spare = true});
  }
  void Flood(UserId first, UserId end) {
    for (UserId user = first; user < end; ++user) {
      WorkAhead(user);
      machine->Run(milliseconds(2));
    }
  }
  void ServeTwice(UserId first, UserId end) {
    for (UserId user = first; user < end; ++user) {
      Serve(Of(user));
      Serve(Of(user));
    }
  }
};

TEST_F(SpareTest, CountsAsNoRequestAndLeavesAHit) {
  Size(64, 128, 256);
  Serve(HistoryOf(1, 64), {.spare = true});
  WorkAhead(1);
  Must(cache().Evict(Tier::kGpu));
  EXPECT_EQ(Serve(Of(1), {.spare = true}).cpu, 256);
  const CacheStats after = stats();
  EXPECT_EQ(after.tokens, TokenCounts());
  EXPECT_EQ(after.requests + after.misses_short_prefix + after.stall_us, 0);
  EXPECT_THAT(after.request_latency.counts, testing::Each(0));
  EXPECT_THAT(after.stall.counts, testing::Each(0));
  EXPECT_EQ(Serve(Of(1)).gpu, 256);
}

TEST_F(SpareTest, ForgottenSinceSaysWhatAStepWouldStore) {
  const Time before = machine->now();
  Must(cache().Forget(1));
  machine->Run(milliseconds(1));
  EXPECT_TRUE(cache().ForgottenSince(1, before));
  EXPECT_FALSE(cache().ForgottenSince(2, before));
  EXPECT_FALSE(cache().ForgottenSince(1, machine->now()));
  Serve(Of(1), {.arrived = before, .spare = true});
  EXPECT_EQ(OnGpu(1), 0);
}

TEST_F(SpareTest, TakesNoRoomWhileAStepWaits) {
  std::optional<ToyPass> holder = Begin({HistoryOf(1, 40 * 32)});
  machine->while_waiting = [&] {
    if (!holder) return;
    EXPECT_EQ(ToyPass(layout, {Of(3)}).Begin(cache(), {.spare = true}).code(),
              StatusCode::kResourceExhausted);
    Begin({Of(3)}, {.max_wait = milliseconds(0)});  // A request may overtake.
    holder.reset();
  };
  Serve(HistoryOf(2, 40 * 32));
  EXPECT_FALSE(holder);
}

TEST_F(SpareTest, ItsReadsGoLastUnlessARequestTakesThemOver) {
  options.transfer_threads = 1;
  Size(64, 128, 256);
  for (const UserId user : {1, 2, 3}) Place(Of(user), Tier::kSsd);
  machine->disk_bytes_per_second = static_cast<double>(image().image_bytes()) / 1e-3;
  const uint64_t read_before = stats().ssd_bytes_read;
  std::string loaded;
  const auto begin = [&](UserId user, char name, bool spare) {
    return Begin({Of(user)}, {.on_loaded = [&, name] { loaded += name; }, .spare = spare});
  };
  ToyPass unclaimed = begin(1, 'u', /*spare=*/true);
  std::optional<ToyPass> claimed = begin(2, 'c', /*spare=*/true);
  ToyPass other = begin(3, 'o', /*spare=*/false);
  machine->Run(milliseconds(1));
  ToyPass heir = begin(2, 'h', /*spare=*/false);
  claimed.reset();
  machine->Run(milliseconds(50));
  EXPECT_EQ(loaded, "ohu");
  for (ToyPass* pass : {&unclaimed, &other, &heir}) Must(pass->Finish());
  EXPECT_EQ(heir.tokens().ssd, 256);
  EXPECT_EQ(stats().ssd_bytes_read - read_before, 24 * image().image_bytes());
}

TEST_F(SpareTest, ItsUploadsGoLastUnlessARequestTakesThemOver) {
  Size(64, 128, 0);
  for (const UserId user : {1, 2, 3}) Place(Of(user), Tier::kCpu);
  std::vector<int32_t> sent;
  machine->on_copy = [&](bool /*up*/, std::span<const HostCopy> copies) {
    for (const HostCopy& copy : copies) sent.push_back(copy.page);
  };
  machine->threads_starve_until = machine->now() + milliseconds(1);
  machine->uploads_hang = true;
  ToyPass unclaimed = Begin({Of(1)}, {.spare = true});
  std::optional<ToyPass> claimed = Begin({Of(2)}, {.spare = true});
  ToyPass other = Begin({Of(3)});
  machine->Run(milliseconds(2));
  EXPECT_EQ(sent.size(), 8 * 3);
  ToyPass heir = Begin({Of(2)});
  claimed.reset();
  machine->Run(milliseconds(1));
  EXPECT_EQ(sent.size(), 16 * 3);
  EXPECT_THAT(sent, testing::Not(testing::Contains(unclaimed.step().plan().kv_indices[0])));
  machine->uploads_hang = false;
  for (ToyPass* pass : {&unclaimed, &other, &heir}) Must(pass->Finish());
  EXPECT_EQ(stats().replans, 0);
}

TEST_F(SpareTest, ItsWriteBacksLetThoseOfARequestPass) {
  Size(64, 128, 256);
  machine->disk_bytes_per_second = static_cast<double>(image().image_bytes()) / 1e-3;
  for (UserId user = 1; user <= 7; ++user) WorkAhead(user);
  machine->Run(milliseconds(2));
  Serve(Of(9));
  machine->Run(milliseconds(45));
  machine->Crash();
  Close();
  machine->Reboot();
  EXPECT_EQ(Below(9), 8);
  EXPECT_LT(Below(7), 8);
}

TEST_F(SpareTest, AHistoryMadeInPiecesSurvivesARestartWithAHigherFloor) {
  Size(64, 128, 256);
  WorkAhead(1);
  Close();
  options.prefix_cache_min_tokens = 256;
  EXPECT_EQ(Serve(Of(1)).ssd, 256);
}

TEST_F(SpareTest, AFloodLeavesTheWriteBudgetToRequests) {
  Size(64, 128, 256);
  options.ssd_write_gb_per_day = ToGiB(2 * 40 * image().image_bytes());  // A burst is 40 blocks.
  Flood(10, 20);
  EXPECT_THAT(stats().blocks.ssd, testing::AllOf(testing::Ge(9), testing::Le(10)));
  Place(Of(1), Tier::kSsd);
  EXPECT_EQ(Below(1), 8);
}

TEST_F(SpareTest, TheRemoteTierGetsItsBlocksOnceTheyAreClaimed) {
  Size(64, 128, 0);
  options.remote_url = "redis://store.invalid";
  Flood(1, 3);
  machine->Run(milliseconds(20));
  EXPECT_THAT(machine->remote_values, testing::IsEmpty());
  Serve(Of(1));
  machine->Run(milliseconds(20));
  EXPECT_EQ(machine->remote_values.size(), 8);
  Must(cache().Flush());
  EXPECT_EQ(machine->remote_values.size(), 16);
}

// The history is claimed at every moment of its write-back, and after a flood has taken its copies.
TEST_F(SpareTest, AClaimedHistoryIsStoredBelowAsAnUnannouncedOneIs) {
  options.remote_url = "redis://store.invalid";
  layout.dtype = DType::kFp32;
  UserId user = 0;
  for (const OffloadCodec codec : {OffloadCodec::kNone, OffloadCodec::kInt8}) {
    for (const int host_blocks : {0, 32}) {
      options.offload_codec = codec;
      Size(256, host_blocks, 256);
      options.ssd_cache_dir = folder.path() / std::to_string(user);
      options.ssd_write_gb_per_day = ToGiB(2 * 200 * image().image_bytes());
      const auto serve = [&](UserId served, bool spare) {
        ToyPass pass(layout, {Of(served)});
        pass.SuitCodecs();
        Must(pass.Begin(cache(), {.spare = spare}));
        Must(pass.Finish());
      };
      for (int wait_us = 0; wait_us < 10'000; wait_us = 4 * wait_us + 10) {
        const size_t remote_before = machine->remote_values.size();
        serve(user += 10, /*spare=*/true);
        machine->Run(std::chrono::microseconds(wait_us));
        for (UserId other = 1; other < 4; ++other) serve(user + other, /*spare=*/true);
        machine->Run(std::chrono::microseconds(wait_us));
        serve(user, /*spare=*/false);
        machine->Run(milliseconds(50));
        EXPECT_EQ(machine->remote_values.size(), remote_before + 8) << user;
        Must(cache().Evict(Tier::kCpu));
        EXPECT_EQ(Below(user), 8) << user;
      }
      Close();
    }
  }
}

TEST_F(SpareTest, AClaimIsAFirstUse) {
  options.eviction = Eviction::kWeighted;
  ServeTwice(1, 5);
  for (UserId user = 10; user < 20; ++user) {
    WorkAhead(user);
    Serve(Of(user));
  }
  for (UserId user = 1; user < 5; ++user) EXPECT_EQ(OnGpu(user), 8) << user;
}

class SpareEvictionTest : public SpareTest, public testing::WithParamInterface<Eviction> {
 protected:
  SpareEvictionTest() {
    options.eviction = GetParam();
    layout.head_dim = 64;  // At this width the weighted policy finds all of a history equally dear.
    Size(64, 0, 0);
  }
};
INSTANTIATE_TEST_SUITE_P(Policies, SpareEvictionTest,
                         testing::Values(Eviction::kLru, Eviction::kWeighted));

TEST_P(SpareEvictionTest, AFloodFlushesNoTier) {
  Size(64, 128, 256);
  for (UserId user = 0; user < 24; ++user) Place(Of(user), Tier::kGpu);
  Flood(100, 160);
  for (UserId user = 18; user < 24; ++user) EXPECT_EQ(OnGpu(user), 8) << user;
  Must(cache().Evict(Tier::kGpu));
  for (UserId user = 12; user < 24; ++user) EXPECT_EQ(Serve(Of(user)).cpu, 256) << user;
  for (UserId user = 0; user < 12; ++user) EXPECT_EQ(Below(user), 8) << user;
}

TEST_P(SpareEvictionTest, AFloodOfLoadsFlushesNoTier) {
  Size(64, 128, 512);
  for (UserId user = 0; user < 40; ++user) Place(Of(user), Tier::kGpu);
  for (UserId user = 0; user < 20; ++user) WorkAhead(user);
  for (UserId user = 34; user < 40; ++user) EXPECT_EQ(OnGpu(user), 8) << user;
  Must(cache().Evict(Tier::kGpu));
  for (UserId user = 28; user < 40; ++user) EXPECT_EQ(Serve(Of(user)).cpu, 256) << user;
}

TEST_P(SpareEvictionTest, AFloodOfPrefetchesFlushesNoHostTier) {
  Size(64, 128, 512);
  for (UserId user = 0; user < 40; ++user) Place(Of(user), Tier::kGpu);
  Must(cache().Evict(Tier::kGpu));
  for (UserId user = 0; user < 20; ++user) {
    for (int again = 0; again < 2; ++again) {  // The second call claims nothing.
      cache().PrefetchSpare({user, Of(user).tokens});
      machine->Run(milliseconds(10));
    }
  }
  EXPECT_EQ(stats().prefetched_blocks, 20 * 8);
  for (UserId user = 28; user < 40; ++user) EXPECT_EQ(Serve(Of(user)).cpu, 256) << user;
  EXPECT_EQ(Serve(Of(19)).cpu, 256);
}

TEST_P(SpareEvictionTest, HistoriesWaitToBeClaimedInATierOfReusedBlocks) {
  ServeTwice(0, 8);
  for (UserId user = 10; user < 40; user += 2) {
    Flood(user, user + 2);
    EXPECT_EQ(Serve(Of(user)).gpu + Serve(Of(user + 1)).gpu, 512) << user;
  }
}

TEST_P(SpareEvictionTest, AHistoryMadeInPiecesLosesItsEndFirst) {
  ServeTwice(0, 8);
  Flood(10, 12);
  Serve(HistoryOf(12, 128), {.spare = true});
  EXPECT_EQ(OnGpu(10), 4);
  EXPECT_TRUE(Peek(10)[3].on_gpu);
}

TEST_P(SpareEvictionTest, AVersionWarmsForAllOfAnothersActiveUsers) {
  ServeTwice(10, 18);
  KvCache next = Share("next");
  for (UserId user = 0; user < 4; ++user) {
    ServeTwice(user, user + 1);
    ServeOn(next, user, {.spare = true});
  }
  for (UserId user = 0; user < 4; ++user) EXPECT_EQ(ServeOn(next, user).gpu, 256) << user;
  EXPECT_EQ(stats().misses_changed_start, 0);
}

}  // namespace
}  // namespace reckv
