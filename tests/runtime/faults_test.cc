// What a request sees when the disk or the device lets it down, on the fake machine.
#include "tests/support/cache_test.h"

namespace reckv {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;
using testing::ElementsAre;
using testing::HasSubstr;

class FaultsTest : public CacheTest {
 protected:
  FaultsTest() {
    machine.emplace(/*seed=*/1);
    layout.head_dim = 512;  // 128 KiB a layer, so each layer is a read of its own.
    Size(16, 32, 32);
  }

  // Every read that touches this layer of this slot meets the fault.
  void BreakRead(int slot, int layer, DiskFault fault) {
    const uint64_t offset = LayerOffset(slot, layer) + image().layer_bytes() / 2;
    machine->disk_fault = [=, others = machine->disk_fault](int disk, const IoRequest& request) {
      const bool hit = request.op == IoOp::kRead && request.offset <= offset &&
                       offset < request.offset + request.size();
      return hit ? fault : others ? others(disk, request) : DiskFault{};
    };
  }
  void BreakAll(IoOp op, DiskFault fault) {
    machine->disk_fault = [=](int, const IoRequest& request) {
      return request.op == op ? fault : DiskFault{};
    };
  }
  void Mend() {
    machine->disk_fault = nullptr;
    machine->Unhang();
  }

  void TearDown() override {
    Mend();
    machine->Run(seconds(1));
    EXPECT_EQ(stats().leased_blocks, 0);
    EXPECT_EQ(stats().pinned_blocks, 0);
  }

  const ToyHistory history = HistoryOf(1, 256);
};

TEST_F(FaultsTest, FailedLoadIsRecomputedAndVerifiedLoadsAreKept) {
  Place(history, Tier::kSsd);
  BreakRead(/*slot=*/2, /*layer=*/2, {DiskFault::kError, EIO});
  ToyPass pass = Begin({history});
  ASSERT_OK(pass.Finish());
  EXPECT_EQ(pass.replans(), 1);
  EXPECT_THAT(pass.step().plan().compute[0], ElementsAre(TokenRange{64, 96}));
  EXPECT_EQ(stats().io_errors, 1);
  EXPECT_LT(stats().ssd_bytes_read, 8 * image().image_bytes());
}

TEST_F(FaultsTest, PrefixOnlyReplanGivesUpAllBehindTheFailedBlock) {
  Size(8, 32, 32);  // And needs no page beyond those it has.
  Place(history, Tier::kSsd);
  BreakRead(5, 1, {DiskFault::kError, EIO});
  EXPECT_EQ(Serve(history, {.prefix_only = true}), (TokenCounts{.ssd = 160, .computed = 96}));
}

TEST_F(FaultsTest, SecondReplanComputesAllThatIsOutstanding) {
  Place(history, Tier::kSsd);
  for (int layer = 0; layer < 3; ++layer) FlipByte(kDataFileName, LayerOffset(layer, layer));
  ToyPass pass = Begin({history});
  ASSERT_OK(pass.Finish());
  EXPECT_EQ(pass.replans(), 2);
  EXPECT_EQ(pass.tokens(), (TokenCounts{.computed = 256}));
}

TEST_F(FaultsTest, ShortTransfersAreFinishedAndStaleCompletionsIgnored) {
  machine->disk_fault = [&](int, const IoRequest& request) {
    const bool shorten = request.size() > 4 * kSectorBytes && machine->Chance(0.7);
    return DiskFault{shorten ? DiskFault::kShort : DiskFault::kRepeat};
  };
  Place(history, Tier::kSsd);
  EXPECT_EQ(Serve(history), (TokenCounts{.ssd = 256}));
  EXPECT_EQ(stats().io_errors + stats().corrupt_blocks, 0);
}

TEST_F(FaultsTest, FlippedTornAndMisplacedBytesAreNeverLoaded) {
  Place(history, Tier::kSsd);
  std::string data = ReadWholeFile(folder.path() / kDataFileName);
  const auto move = [&](uint64_t from, uint64_t to, uint64_t size) {
    data.replace(to, size, data.substr(from, size));
  };
  data[LayerOffset(0, 2) + 777] ^= 1;
  data.replace(LayerOffset(1, 2) + kSectorBytes, kSectorBytes, kSectorBytes, '\0');
  move(LayerOffset(2, 1), LayerOffset(2, 2), image().layer_bytes());
  move(kFileHeaderBytes + 4 * image().image_bytes(), kFileHeaderBytes + 3 * image().image_bytes(),
       image().image_bytes());
  folder.Write(kDataFileName, data);

  ToyPass pass = Begin({history});
  machine->Run(seconds(1));
  ASSERT_OK(pass.Finish());
  EXPECT_EQ(pass.tokens(), (TokenCounts{.ssd = 128, .computed = 128}));
  EXPECT_EQ(stats().corrupt_blocks, 4);
}

TEST_F(FaultsTest, BadBlockLeavesTheIndexSoNoRequestMeetsItTwice) {
  Place(history, Tier::kSsd);
  FlipByte(kDataFileName, LayerOffset(3, 0));
  {
    ToyPass cancelled = Begin({history});
    ASSERT_OK(cancelled.RunLayer());
    EXPECT_EQ(cancelled.replans(), 1);
  }
  ToyPass pass = Begin({history});
  EXPECT_THAT(pass.step().plan().compute[0], ElementsAre(TokenRange{96, 128}));
  ASSERT_OK(pass.Finish());
  EXPECT_EQ(pass.replans(), 0);
}

TEST_F(FaultsTest, LayerIsHandedOutOnceItHasArrivedAndNotAfterTheRest) {
  Place(history, Tier::kSsd);
  BreakRead(7, 1, {DiskFault::kHang});
  ToyPass pass = Begin({history});
  const Time began = machine->now();
  ASSERT_OK(pass.RunLayer());
  EXPECT_LT(machine->now() - began, milliseconds(5));
  Mend();
  ASSERT_OK(pass.Finish());
  EXPECT_EQ(pass.replans(), 0);
}

TEST_F(FaultsTest, HungReadIsRecomputedAndItsPageStaysOutOfUseUntilItEnds) {
  options.load_timeout_ms = 50;
  Place(history, Tier::kSsd);
  BreakRead(7, 1, {DiskFault::kHang});
  const Time began = machine->now();
  EXPECT_EQ(Serve(history), (TokenCounts{.ssd = 224, .computed = 32}));
  EXPECT_LT(machine->now() - began, milliseconds(70));
  EXPECT_EQ(stats().load_timeouts, 1);

  // Fill the host tier, let the read land, and check every block that could have been in its way.
  for (UserId user = 2; user < 6; ++user) Place(HistoryOf(user, 256), Tier::kCpu);
  EXPECT_EQ(stats().pinned_blocks, 2);  // Its slot and its host page.
  Mend();
  machine->Run(milliseconds(10));
  for (UserId user = 5; user >= 2; --user) EXPECT_LE(Serve(HistoryOf(user, 256)).computed, 32);
}

TEST_F(FaultsTest, PagesStayLeasedUntilTheStreamHasFinished) {
  FakeStream stream;  // The machine does not run this one.
  for (const bool commit : {false, true}) {
    {
      ToyPass pass(layout, {history}, &stream);
      ASSERT_OK(pass.Begin(cache()));
      ASSERT_OK(commit ? pass.Finish() : pass.RunLayer());
    }
    machine->Run(milliseconds(1));
    EXPECT_EQ(stats().leased_blocks, 8);
    EXPECT_EQ(stats().blocks.gpu, 0);
    stream.Synchronize();
    EXPECT_EQ(stats().leased_blocks, 0);
  }
  EXPECT_EQ(stats().blocks.gpu, 8);
}

TEST_F(FaultsTest, CancellingOneStepKeepsAnothersLoad) {
  Place(history, Tier::kSsd);
  std::optional<ToyPass> first = Begin({history});
  ToyPass second = Begin({history});
  ASSERT_OK(first->RunLayer());
  first.reset();
  ASSERT_OK(second.Finish());
  EXPECT_EQ(second.tokens(), (TokenCounts{.ssd = 256}));
  EXPECT_EQ(stats().ssd_bytes_read, 8 * image().image_bytes());
}

TEST_F(FaultsTest, OneReplanCoversEveryBlockThatALayerShowsToBeDamaged) {
  Place(history, Tier::kSsd);
  machine->disk_bytes_per_second = 100e6;
  for (const int slot : {0, 3, 7}) FlipByte(kDataFileName, LayerOffset(slot, 0));
  EXPECT_EQ(Serve(history), (TokenCounts{.ssd = 160, .computed = 96}));
  EXPECT_EQ(stats().replans, 1);
}

TEST_F(FaultsTest, SlowDiskCostsWriteBacksAndNeverStallsARequest) {
  Size(16, 64, 32);
  BreakAll(IoOp::kWrite, {DiskFault::kHang});
  const Time began = machine->now();
  for (UserId user = 0; user < 12; ++user) {
    Serve(HistoryOf(user, 256));
    machine->Run(milliseconds(1));
  }
  EXPECT_LT(machine->now() - began, milliseconds(20));
  EXPECT_EQ(Serve(HistoryOf(9, 256)).computed, 0);  // The host tier went on taking blocks.
  Mend();
  ASSERT_OK(cache().Flush());
  EXPECT_GT(stats().skipped_write_backs, 0);
}

TEST_F(FaultsTest, AHungDiskThatHoldsEveryHostPageKeepsNobodyWaitingForOne) {
  Size(16, 2, 32);
  options.remote_url = "redis://store.invalid";
  options.load_timeout_ms = 100;
  const ToyHistory only_remote = HistoryOf(2, 256);
  Place(only_remote, Tier::kSsd);
  ASSERT_OK(cache().Evict(Tier::kSsd));
  Place(history, Tier::kSsd);
  BreakAll(IoOp::kRead, {DiskFault::kHang});
  Serve(history);

  // Other callers' inquiries keep being answered, for ten seconds.
  const Time began = machine->now();
  UserId stranger = 10;
  machine->while_waiting = [&] {
    const ToyHistory unknown = HistoryOf(++stranger, 256);
    if (machine->now() - began < seconds(10)) cache().Prefetch({unknown.user, unknown.tokens});
  };
  EXPECT_EQ(Serve(only_remote), (TokenCounts{.computed = 256}));
  machine->while_waiting = nullptr;
  EXPECT_LT(machine->now() - began, seconds(1));
}

TEST_F(FaultsTest, SkippedBlockIsWrittenOnALaterHitOrByFlush) {
  machine->device_failure_chance = 1;
  Serve(history);
  Serve(HistoryOf(2, 256));
  machine->Run(milliseconds(20));
  machine->device_failure_chance = 0;
  EXPECT_EQ(stats().blocks.cpu, 0);
  Serve(history);
  machine->Run(milliseconds(20));
  EXPECT_EQ(stats().blocks.ssd, 8);
  ASSERT_OK(cache().Flush());
  EXPECT_EQ(stats().blocks.ssd, 16);
}

TEST_F(FaultsTest, PrefetchThatAStepTakesOverLetsGoOfItsPage) {
  Size(32, 2, 32);
  Place(history, Tier::kSsd);
  cache().Prefetch({history.user, history.tokens});
  EXPECT_EQ(Serve(history), (TokenCounts{.ssd = 256}));
  EXPECT_EQ(stats().load_timeouts, 0);
}

TEST_F(FaultsTest, FailedDeviceCopyIsRecomputed) {
  Place(history, Tier::kCpu);
  machine->device_failure_chance = 1;
  EXPECT_EQ(Serve(history), (TokenCounts{.computed = 256}));
  EXPECT_THAT(log, HasSubstr("device error"));
}

TEST_F(FaultsTest, FullDiskTakesTheTierOutOfServiceLoudlyAndItComesBack) {
  BreakAll(IoOp::kWrite, {DiskFault::kError, ENOSPC});
  Serve(history);
  EXPECT_TRUE(Fails(cache().Flush(), StatusCode::kUnavailable, "out of service"));
  EXPECT_TRUE(Fails(cache().Forget(2), StatusCode::kUnavailable, "out of service"));
  EXPECT_EQ(stats().ssd_folders_down, 1);
  EXPECT_THAT(log, HasSubstr("No space left on device"));
  EXPECT_EQ(Serve(history), (TokenCounts{.gpu = 256}));

  Mend();
  machine->Run(seconds(3));
  EXPECT_EQ(stats().ssd_folders_down, 0);
  Place(history, Tier::kSsd);
  EXPECT_EQ(Serve(history), (TokenCounts{.ssd = 256}));
}

TEST_F(FaultsTest, HungDiskStopsCostingRequestsATimeout) {
  options.load_timeout_ms = 200;
  for (UserId user = 0; user < 4; ++user) Place(HistoryOf(user, 256), Tier::kSsd);
  BreakAll(IoOp::kRead, {DiskFault::kHang});
  for (UserId user = 0; user < 3; ++user) EXPECT_EQ(Serve(HistoryOf(user, 256)).computed, 256);
  machine->Run(milliseconds(100));
  EXPECT_EQ(stats().ssd_folders_down, 1);
  const Time began = machine->now();
  EXPECT_EQ(Serve(HistoryOf(3, 256)).computed, 256);
  EXPECT_LT(machine->now() - began, milliseconds(5));
}

TEST_F(FaultsTest, FoldersAreStripedAndOneFailsAlone) {
  options.ssd_cache_dir = (folder.path() / "a").string() + ";" + (folder.path() / "b").string();
  Place(history, Tier::kSsd);
  machine->disk_fault = [](int disk, const IoRequest&) {
    return disk == 1 ? DiskFault{DiskFault::kError, EIO} : DiskFault{};
  };
  ToyPass pass = Begin({history});
  machine->Run(milliseconds(10));
  ASSERT_OK(pass.Finish());
  EXPECT_EQ(pass.tokens(), (TokenCounts{.ssd = 128, .computed = 128}));
  EXPECT_EQ(stats().ssd_folders_down, 1);
  machine->Run(milliseconds(10));
  EXPECT_EQ(stats().blocks.ssd, 8);  // The sound folder took the recomputed ones.
}

TEST_F(FaultsTest, FlushSucceedsOnTheFoldersThatAreLeftButForgetDoesNot) {
  options.ssd_cache_dir = (folder.path() / "a").string() + ";" + (folder.path() / "b").string();
  cache();
  machine->disk_fault = [](int disk, const IoRequest&) {
    return disk == 1 ? DiskFault{DiskFault::kError, EIO} : DiskFault{};
  };
  Serve(history);
  EXPECT_OK(cache().Flush());
  EXPECT_EQ(stats().ssd_folders_down, 1);
  EXPECT_EQ(stats().blocks.ssd, 8);
  EXPECT_TRUE(Fails(cache().Forget(2), StatusCode::kUnavailable, "out of service"));
}

TEST_F(FaultsTest, CloseDrainsWriteBacksButDoesNotWaitForAHungDisk) {
  Serve(history);
  Close();
  EXPECT_EQ(stats().blocks.ssd, 8);

  BreakAll(IoOp::kWrite, {DiskFault::kHang});
  Serve(HistoryOf(2, 256));
  const Time began = machine->now();
  Close();
  EXPECT_LT(machine->now() - began, seconds(5));
  EXPECT_THAT(log, HasSubstr("closing without freeing"));
  options.ssd_cache_dir = folder.path() / "next";  // The first stays locked: writes may yet land.
}

TEST_F(FaultsTest, HostTierIsPinnedInPiecesThatNoBlockStraddles) {
  Size(16, 0, 0);
  options.cpu_cache_gb = 1.01;
  cache();
  ASSERT_EQ(machine->pinned_bytes.size(), 2);
  for (const size_t bytes : machine->pinned_bytes) {
    EXPECT_LE(bytes, kGiB);
    EXPECT_EQ(bytes % image().image_bytes(), 0);
  }
}

class TwoGpusTest : public FaultsTest {
 protected:
  TwoGpusTest() { machine.emplace(/*seed=*/1, /*gpus=*/2); }
};

TEST_F(TwoGpusTest, BlocksComeFromAPeerOrLowerTiersStandIn) {
  for (const bool peer_fails : {false, true}) {
    machine->peer_failure_chance = peer_fails ? 1 : 0;
    const ToyHistory wanted = HistoryOf(peer_fails ? 1 : 2, 128);
    Serve(wanted, {.device = 0});
    ASSERT_OK(cache().Flush());
    EXPECT_EQ(Serve(wanted, {.device = 1}),
              (peer_fails ? TokenCounts{.cpu = 128} : TokenCounts{.gpu = 128}));
    EXPECT_EQ(stats().peer_blocks, 4);
  }
}

using OutOfMemoryTest = CacheTest;

TEST_F(OutOfMemoryTest, LaterCallsFailAndNoneThrows) {
  machine.emplace(/*seed=*/1);
  options.remote_url = "redis://fake";
  const ToyHistory history = HistoryOf(1, 256);
  ToyPass running = Begin({history});
  machine->remote_fault = [](const RemoteRequest&) -> DiskFault { throw std::bad_alloc(); };
  ToyPass late(layout, {HistoryOf(2, 256)});
  EXPECT_THAT(late.Begin(cache(), {}).message(), HasSubstr("ran out of memory"));

  EXPECT_NO_THROW(running.step().Interrupt());
  EXPECT_THAT(running.Finish().message(), HasSubstr("ran out of memory"));
  EXPECT_THAT(cache().Flush().message(), HasSubstr("ran out of memory"));
  EXPECT_EQ(stats().requests, 0);
}

}  // namespace
}  // namespace reckv
