// Forget erases a user wherever the options could have put them, or fails.
#include <gmock/gmock.h>

#include <fstream>

#include "reckv/internal/staged_forget.h"
#include "reckv/ssd_folder.h"
#include "tests/support/cache_test.h"

namespace reckv {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class ErasureTest : public CacheTest {
 protected:
  uint64_t Forget(UserId user) {
    uint64_t erased = 0;
    Must(cache().ForgetUsers({&user, 1}, {&erased, 1}));
    return erased;
  }
  // Stores six blocks of each user in `where`, through a cache that then closes.
  void Store(const std::filesystem::path& where, std::initializer_list<UserId> users) {
    const std::string named = std::exchange(options.ssd_cache_dir, where);
    for (const UserId user : users) Place(HistoryOf(user, 6 * options.page_size), Tier::kSsd);
    Close();
    options.ssd_cache_dir = named;
  }
  uint64_t BlocksIn(const std::filesystem::path& where) const {
    return Must(InspectSsdFolder(where, /*verify=*/true)).blocks;
  }

  const ToyHistory guest = HistoryOf(1001, 192);
  const ToyHistory account = {7, guest.tokens};
};

TEST_F(ErasureTest, AGuestWhoLogsInHasBlocksOfTheirOwnInEveryTier) {
  for (const Tier tier : {Tier::kGpu, Tier::kCpu, Tier::kSsd}) {
    Place(guest, tier);
    const BlockPresence seen = Must(cache().Peek({account.user, account.tokens})).front();
    EXPECT_FALSE(seen.on_gpu || seen.below);
    EXPECT_EQ(Serve(account), (TokenCounts{.computed = 192}));
    EXPECT_EQ(Forget(account.user), 6);
    EXPECT_EQ(Serve(guest).computed, 0);
  }
}

TEST_F(ErasureTest, StoredBlocksServeTheirWriterWhetherOrNotPrefixesWereShared) {
  options.share_prefixes = true;
  Place(guest, Tier::kSsd);
  EXPECT_EQ(Serve(account), (TokenCounts{.ssd = 192}));
  Close();
  options.share_prefixes = false;
  EXPECT_EQ(Serve(guest), (TokenCounts{.ssd = 192}));
  EXPECT_EQ(Serve(account), (TokenCounts{.computed = 192}));
  Must(cache().Flush());
  Close();
  options.share_prefixes = true;
  EXPECT_EQ(Serve({8, guest.tokens}), (TokenCounts{.ssd = 192}));
  EXPECT_EQ(Forget(guest.user) + Forget(account.user), 12);
  EXPECT_FALSE(HasBytesOf(folder.path(), guest.user));
}

TEST_F(ErasureTest, AScrubThatIsRepeatedKeepsWhatTheUserHasStoredSince) {
  machine.emplace(1);
  const std::vector<UserId> users = {1, 2};
  for (const UserId user : users) Place(HistoryOf(user, 192), Tier::kGpu);
  const Time before = machine->now();
  ASSERT_OK(DropUsers(cache(), users));
  EXPECT_EQ(stats().erased_blocks, 12);
  machine->disk_fault = [](int, const IoRequest&) {
    return DiskFault{DiskFault::Kind::kError, EIO};
  };
  EXPECT_FALSE(ScrubDroppedBlocks(cache(), users).ok());
  EXPECT_TRUE(HasBytesOf(folder.path(), 2));
  machine->disk_fault = nullptr;
  machine->Run(std::chrono::seconds(5));

  EXPECT_EQ(Serve(HistoryOf(2, 192), {.arrived = before}), (TokenCounts{.computed = 192}));
  Place(HistoryOf(1, 128), Tier::kSsd);
  ASSERT_OK(ScrubDroppedBlocks(cache(), users));
  EXPECT_FALSE(HasBytesOf(folder.path(), 2));
  EXPECT_EQ(BlocksIn(folder.path()), 4);
  EXPECT_EQ(Serve(HistoryOf(1, 192)), (TokenCounts{.ssd = 128, .computed = 64}));
}

TEST_F(ErasureTest, UsersCanBeDroppedWhileAForgetWaitsForTheDisk) {
  machine.emplace(1);
  for (const UserId user : {1, 2}) Place(HistoryOf(user, 192), Tier::kGpu);
  const Time before = machine->now();
  bool dropped = false;
  machine->while_waiting = [&] {
    if (std::exchange(dropped, true)) return;
    EXPECT_OK(DropUsers(cache(), std::vector<UserId>{2}));
    EXPECT_TRUE(cache().ForgottenSince(1, Time::max()));
    EXPECT_FALSE(cache().ForgottenSince(2, Time::max()));
  };
  EXPECT_EQ(Forget(1), 6);
  machine->while_waiting = nullptr;
  EXPECT_TRUE(cache().ForgottenSince(2, before));
  EXPECT_FALSE(cache().ForgottenSince(3, before));
  ASSERT_OK(DistrustEarlierRequests(cache()));
  EXPECT_TRUE(cache().ForgottenSince(3, before));
}

TEST_F(ErasureTest, CountsEachBlockOnceForItsUser) {
  Place(HistoryOf(1, 192), Tier::kGpu);
  Place(HistoryOf(2, 128), Tier::kSsd);
  Place(HistoryOf(3, 128), Tier::kGpu);
  const std::vector<UserId> users = {2, 0, 1, 2};
  std::vector<uint64_t> erased(users.size());
  ASSERT_OK(cache().ForgetUsers(users, erased));
  EXPECT_THAT(erased, ElementsAre(4, 0, 6, 0));
  EXPECT_EQ(Forget(1), 0);
  EXPECT_EQ(stats().erased_blocks, 10);
  EXPECT_EQ(stats().forgotten_users, 4);
  EXPECT_FALSE(cache().ForgetUsers(users, {erased.data(), 1}).ok());
}

TEST_F(ErasureTest, ReachesAFolderThatIsNamedButNotOpened) {
  Store(folder.path(), {1, 2, 3});
  options.ssd_cache_gb = 0;
  options.page_size = 16;
  EXPECT_EQ(Forget(1), 6);
  const UserId second = 2;
  ASSERT_OK(ForgetStoredUsers(options, {&second, 1}));
  EXPECT_FALSE(HasBytesOf(folder.path(), 1) || HasBytesOf(folder.path(), 2));
  EXPECT_EQ(BlocksIn(folder.path()), 6);
}

TEST_F(ErasureTest, ReachesTheSubfoldersOfOtherShapesAndSoDoesClearing) {
  const std::filesystem::path subfolder = folder.path() / "shape-other";
  Store(folder.path(), {1});
  options.page_size = 64;
  Store(subfolder, {1, 2});
  const std::string other = Must(SsdGeometry(options, layout));
  options.page_size = 32;

  const std::vector<SsdFolderContents> listed = Must(ListSsdFolders(folder.path()));
  ASSERT_EQ(listed.size(), 2);
  EXPECT_EQ(listed[0].geometry, Must(SsdGeometry(options, layout)));
  EXPECT_EQ(std::tie(listed[1].path, listed[1].geometry), std::tie(subfolder, other));

  EXPECT_EQ(Forget(1), 6 + 6);
  EXPECT_FALSE(HasBytesOf(subfolder, 1));
  EXPECT_FALSE(ClearSsdFolder(folder.path()).ok());
  EXPECT_EQ(BlocksIn(subfolder), 6);
  Close();
  ASSERT_OK(ClearSsdFolder(folder.path()));
  EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
}

TEST_F(ErasureTest, ADividedFolderTakesNoFurtherCacheButIsReached) {
  Store(folder.path() / "shape-other", {1});
  EXPECT_THAT(TryOpen().status().message(), HasSubstr("is divided among"));
  options.ssd_cache_gb = 0;
  EXPECT_EQ(Forget(1), 6);
}

TEST_F(ErasureTest, FailsOnAFolderBehindABrokenLinkButNotOnOneThatWasNeverMade) {
  const UserId user = 1;
  options.ssd_cache_dir = folder.path() / "disk/cache";
  EXPECT_OK(ForgetStoredUsers(options, {&user, 1}));
  std::filesystem::create_symlink("unmounted", folder.path() / "disk");
  EXPECT_FALSE(ForgetStoredUsers(options, {&user, 1}).ok());
}

TEST_F(ErasureTest, FailsWhileAnotherCacheHasTheFolder) {
  const KvCache holder = Must(TryOpen());
  options.ssd_cache_gb = 0;
  EXPECT_THAT(cache().Forget(1).message(), HasSubstr("is in use"));
  EXPECT_EQ(stats().failed_erasures, 1);
  EXPECT_EQ(stats().forgotten_users, 0);
}

TEST_F(ErasureTest, FailsOnAFolderThatItCannotRead) {
  Store(folder.path(), {1});
  for (const char* file : {kIndexFileName, kDataFileName}) FlipByte(file, 0);
  options.ssd_cache_gb = 0;
  EXPECT_THAT(cache().Forget(1).message(), HasSubstr("reckv clear"));
}

// The parameter says whether the cache that forgets has the folder open.
class PowerCutTest : public ErasureTest, public testing::WithParamInterface<bool> {
 protected:
  // User 1 has slots 0 to 5, and user 2 has 6 to 11. Then user 3 takes 0 to 5, user 4 the unused
  // ones, and the power fails before any of their records has reached the disk.
  PowerCutTest() {
    Size(64, 128, 18);
    for (const UserId user : {1, 2}) Place(HistoryOf(user, 192), Tier::kSsd);
    const std::string index = ReadWholeFile(folder.path() / kIndexFileName);
    before_ = ReadWholeFile(folder.path() / kDataFileName);
    for (const UserId user : {4, 3}) Place(HistoryOf(user, 192), Tier::kSsd);
    data_ = ReadWholeFile(folder.path() / kDataFileName);
    Close();
    folder.Write(kIndexFileName, index);
    folder.Write(kDataFileName, data_);
  }
  void ForgetAfterRestart(UserId user) {
    const double size = options.ssd_cache_gb;
    if (!GetParam()) options.ssd_cache_gb = 0;
    ASSERT_TRUE(HasBytesOf(folder.path(), user));
    Forget(user);
    EXPECT_FALSE(HasBytesOf(folder.path(), user));
    Close();
    options.ssd_cache_gb = size;
    EXPECT_EQ(Serve(HistoryOf(2, 192)), (TokenCounts{.ssd = 192}));
  }

  std::string before_;
  std::string data_;
};

INSTANTIATE_TEST_SUITE_P(Folder, PowerCutTest, testing::Bool(),
                         [](const auto& test) { return test.param ? "Open" : "Idle"; });

TEST_P(PowerCutTest, ABlockUnderAnotherOwnersRecordIsErased) { ForgetAfterRestart(3); }

TEST_P(PowerCutTest, ABlockUnderAnEmptyRecordIsErased) { ForgetAfterRestart(4); }

TEST_P(PowerCutTest, ABlockBehindAnotherOwnersHeaderIsErased) {
  for (int slot = 0; slot < 6; ++slot) {
    const uint64_t start = kFileHeaderBytes + slot * image().image_bytes();
    data_.replace(start, kSectorBytes, before_, start, kSectorBytes);
  }
  folder.Write(kDataFileName, data_);
  ForgetAfterRestart(3);
}

TEST_P(PowerCutTest, TheDoubtOutlastsACleanRestart) {
  cache();
  Close();
  ForgetAfterRestart(3);
}

// Damage stands in for a slot in doubt: Forget erases it only if it reads it.
TEST_F(ErasureTest, ReadsNoSlotOfAFolderThatWasClosedCleanly) {
  Store(folder.path(), {1});
  FlipByte(kDataFileName, LayerOffset(0, 0));
  EXPECT_EQ(Forget(2), 0);
  EXPECT_EQ(stats().blocks.ssd, 6);
}

TEST_F(ErasureTest, TheTiersAreLeftOutOfCoreDumps) {
  const auto kib_left_out = [] {
    std::ifstream maps("/proc/self/smaps");
    int64_t total = 0;
    int64_t size = 0;
    for (std::string line; std::getline(maps, line);) {
      if (line.starts_with("Size:")) size = std::stoll(line.substr(5));
      // A sanitizer's shadow memory is not dumped either, but only blocks are wiped on fork.
      const auto has = [&](const char* flag) { return line.find(flag) != std::string::npos; };
      if (line.starts_with("VmFlags:") && has(" dd") && has(" wf")) total += size;
    }
    return total;
  };
  options.gpu_cache_gb = options.cpu_cache_gb = 1.0 / 64;
  const int64_t before = kib_left_out();
  cache();
  EXPECT_GE(kib_left_out() - before, 31 * 1024);
}

}  // namespace
}  // namespace reckv
