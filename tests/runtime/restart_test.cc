// What an SSD folder keeps across restarts, damage and Forget, on the real disk.
#include <sys/resource.h>
#include <sys/stat.h>

#include "reckv/ssd_folder.h"
#include "tests/support/cache_test.h"

namespace reckv {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

class RestartTest : public CacheTest {
 protected:
  fs::path index_file() const { return folder.path() / kIndexFileName; }
  fs::path data_file() const { return folder.path() / kDataFileName; }
  SsdFolderReport Inspect() const { return Must(InspectSsdFolder(folder.path(), /*verify=*/true)); }

  void StoreAndClose() {
    Place(history, Tier::kSsd);
    Close();
  }
  // Lets every load end before the first wait, so that one replan sees all the failures.
  TokenCounts ServeAfterLoads() {
    cache().Prefetch({history.user, history.tokens});
    Must(cache().Flush());
    return Serve(history);
  }

  const ToyHistory history = HistoryOf(1, 320);
};

TEST_F(RestartTest, IndexIsRecoveredWithoutReadingTheData) {
  StoreAndClose();
  EXPECT_EQ(stats().blocks.ssd, 10);
  EXPECT_EQ(stats().ssd_bytes_read, 0);
  EXPECT_EQ(Serve(history), (TokenCounts{.ssd = 320}));
}

TEST_F(RestartTest, OldestBlocksAreStillEvictedFirst) {
  Size(64, 128, 12);
  for (const UserId user : {1, 2, 3, 4}) Place(HistoryOf(user, 128), Tier::kSsd);
  Close();
  Place(HistoryOf(5, 128), Tier::kSsd);
  EXPECT_EQ(Begin({HistoryOf(4, 128), HistoryOf(3, 128)}).tokens(), (TokenCounts{.ssd = 256}));
  EXPECT_EQ(Begin({HistoryOf(2, 128)}).tokens(), (TokenCounts{.computed = 128}));
}

TEST_F(RestartTest, ShortHistoriesAreSkippedAndLongOnesThatBeganShortStayWhole) {
  for (const size_t tokens : {130, 200, 400}) Place(HistoryOf(1, tokens), Tier::kGpu);
  Place(HistoryOf(2, 255), Tier::kGpu);
  Place(HistoryOf(3, 256), Tier::kGpu);
  Close();
  options.prefix_cache_min_tokens = 256;
  EXPECT_EQ(stats().skipped_short_on_load, 7);
  EXPECT_EQ(Serve(HistoryOf(1, 400)), (TokenCounts{.ssd = 384, .computed = 16}));
  EXPECT_EQ(Serve(HistoryOf(3, 256)), (TokenCounts{.ssd = 256}));
  EXPECT_OK(cache().Forget(2));
  EXPECT_FALSE(HasBytesOf(folder.path(), 2));
}

TEST_F(RestartTest, NewWeightsOrNamespaceReuseTheFolderAndMiss) {
  StoreAndClose();
  layout.model_version = "retrained";
  EXPECT_EQ(Serve(history), (TokenCounts{.computed = 320}));
  Close();
  options.cache_namespace = "tenant";
  EXPECT_EQ(Serve(history), (TokenCounts{.computed = 320}));
  Close();
  options.cache_namespace = "";
  layout.model_version = "toy";
  EXPECT_EQ(Serve(history), (TokenCounts{.ssd = 320}));
}

TEST_F(RestartTest, AnotherGeometryOrANewerFormatIsRefusedAndNothingChanges) {
  StoreAndClose();
  const std::string data = ReadWholeFile(data_file());
  std::string index = ReadWholeFile(index_file());
  layout.dtype = DType::kFp16;
  EXPECT_TRUE(Fails(TryOpen(), StatusCode::kInvalidArgument, "dtype=bf16"));
  EXPECT_TRUE(Fails(TryOpen(), StatusCode::kInvalidArgument, "reckv clear"));
  EXPECT_EQ(ReadWholeFile(index_file()), index);

  layout.dtype = DType::kBf16;
  index[8] = kSsdFormatVersion + 1;
  const uint64_t checksum = Hash64(std::as_bytes(std::span(index).first(kFileHeaderBytes - 8)), 0);
  index.replace(kFileHeaderBytes - 8, 8, reinterpret_cast<const char*>(&checksum), 8);
  folder.Write(kIndexFileName, index);
  EXPECT_TRUE(Fails(TryOpen(), StatusCode::kInvalidArgument, "upgrade RecKV"));
  EXPECT_EQ(ReadWholeFile(index_file()), index);
  EXPECT_EQ(ReadWholeFile(data_file()), data);
}

TEST_F(RestartTest, ResizingKeepsWhatFits) {
  Place(HistoryOf(2, 640), Tier::kSsd);
  Place(history, Tier::kSsd);
  ASSERT_OK(cache().Evict(Tier::kSsd, 2));
  for (const auto& [slots, kept] : {std::pair{300, 10}, {12, 10}, {6, 6}, {64, 6}}) {
    Close();
    Size(64, 128, slots);
    EXPECT_EQ(stats().blocks.ssd, kept);
    EXPECT_EQ(fs::file_size(data_file()), kFileHeaderBytes + slots * image().image_bytes());
    EXPECT_EQ(Inspect().corrupt_blocks + Inspect().damaged_records, 0);
  }
  EXPECT_EQ(Serve(history), (TokenCounts{.ssd = 192, .computed = 128}));
}

TEST_F(RestartTest, LostIndexIsRebuiltFromTheSlots) {
  const std::vector<std::function<void()>> damages = {
      [&] { fs::remove(index_file()); },
      [&] { fs::resize_file(index_file(), kFileHeaderBytes + 100); },
      [&] { folder.Write(kIndexFileName, std::string(fs::file_size(index_file()), '\0')); },
      [&] { FlipByte(kIndexFileName, kFileHeaderBytes + 3 * kRecordBytes + 5); },
      [&] { FlipByte(kIndexFileName, 8); },  // The version.
      [&] {
        FlipByte(kIndexFileName, 13);
        FlipByte(kDataFileName, 13);
      }};
  StoreAndClose();
  for (const auto& damage : damages) {
    damage();
    EXPECT_EQ(Serve(history), (TokenCounts{.ssd = 320}));
    Close();
    EXPECT_EQ(Inspect().damaged_records, 0);
  }
  EXPECT_THAT(log, HasSubstr("was damaged"));
}

TEST_F(RestartTest, TruncatedDataKeepsTheBlocksBeforeTheCut) {
  StoreAndClose();
  fs::resize_file(data_file(), LayerOffset(6, 1));
  EXPECT_EQ(Serve(history), (TokenCounts{.ssd = 192, .computed = 128}));
  Close();
  fs::remove(data_file());
  EXPECT_EQ(Serve(history), (TokenCounts{.computed = 320}));
  EXPECT_EQ(stats().corrupt_blocks, 0);
}

TEST_F(RestartTest, DataCutOrFlippedUnderARunningCacheIsCountedAndRecomputed) {
  Place(history, Tier::kSsd);
  fs::resize_file(data_file(), LayerOffset(7, 1));
  FlipByte(kDataFileName, LayerOffset(0, 2));
  EXPECT_EQ(Inspect().corrupt_blocks, 1);
  EXPECT_EQ(ServeAfterLoads(), (TokenCounts{.cpu = 192, .computed = 128}));
  EXPECT_EQ(stats().corrupt_blocks, 4);
  EXPECT_EQ(stats().ssd_folders_down, 0);
}

TEST_F(RestartTest, HeaderThatClaimsHugeSlotsCostsNoMemory) {
  Geometry huge = GeometryOf(Must(ShapeOf(options, layout)));
  huge.image = ImageLayout(/*layers=*/2, /*layer_bytes=*/400 * kMiB, /*codec=*/0);
  std::array<std::byte, kFileHeaderBytes> header{};
  EncodeFileHeader({huge}, header);
  const std::string bytes(reinterpret_cast<const char*>(header.data()), header.size());
  for (const char* file : {kIndexFileName, kDataFileName}) {
    folder.Write(file, bytes + std::string(4 * kRecordBytes, 'x'));
  }
  const auto peak_kib = [] {
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss;
  };
  const int64_t before = peak_kib();
  EXPECT_EQ(Must(InspectSsdFolder(folder.path(), /*verify=*/false)).damaged_records, 4);
  EXPECT_LT(peak_kib() - before, 100 * 1024);
}

TEST_F(RestartTest, EvictedBlocksStayEvicted) {
  Place(history, Tier::kSsd);
  ASSERT_OK(cache().Evict(Tier::kSsd, history.user));
  Close();
  EXPECT_EQ(stats().blocks.ssd, 0);
  EXPECT_EQ(Inspect().stale_slots, 10);
}

TEST_F(RestartTest, SecondCacheOnAFolderIsRefusedAndSoIsClear) {
  cache();
  EXPECT_TRUE(Fails(TryOpen(), StatusCode::kInvalidArgument, "in use by another process"));
  EXPECT_TRUE(Fails(ClearSsdFolder(folder.path()), StatusCode::kInvalidArgument, "in use"));
}

TEST_F(RestartTest, FolderHoldsTwoPrivateFilesAndClearRemovesOnlyThose) {
  const fs::path other = folder.Write("notes.txt", "mine");
  StoreAndClose();
  for (const fs::path& file : {index_file(), data_file()}) {
    EXPECT_EQ(fs::status(file).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  }
  const SsdFolderReport report = Inspect();
  EXPECT_EQ(report.slots, 256);
  EXPECT_EQ(report.blocks, 10);
  EXPECT_EQ(report.users, 1);

  EXPECT_GT(Must(ClearSsdFolder(folder.path())), 256 * report.slot_bytes);
  EXPECT_THAT(std::vector<fs::path>(fs::directory_iterator(folder.path()), {}),
              testing::ElementsAre(other));
  EXPECT_TRUE(
      Fails(InspectSsdFolder(folder.path(), false), StatusCode::kInvalidArgument, "has no"));
}

using ForgetTest = RestartTest;

TEST_F(ForgetTest, ErasesListedEvictedInFlightAndOlderBlocksAndNobodyElses) {
  Place(HistoryOf(2, 320), Tier::kGpu);
  StoreAndClose();
  layout.model_version = "retrained";
  Place(history, Tier::kSsd);
  ASSERT_OK(cache().Evict(Tier::kSsd, 1));
  Serve(HistoryOf(1, 1000));
  ASSERT_TRUE(HasBytesOf(folder.path(), 1));

  ASSERT_OK(cache().Forget(1));
  EXPECT_FALSE(HasBytesOf(folder.path(), 1));
  ASSERT_OK(cache().Flush());
  EXPECT_FALSE(HasBytesOf(folder.path(), 1));
  EXPECT_EQ(stats().blocks.gpu + stats().blocks.cpu, 0);
  Close();
  layout.model_version = "toy";
  EXPECT_EQ(stats().blocks.ssd, 10);
  EXPECT_EQ(Serve(HistoryOf(2, 320)), (TokenCounts{.ssd = 320}));
}

TEST_F(ForgetTest, ErasesASlotWhoseOwnerCanNoLongerBeRead) {
  StoreAndClose();
  FlipByte(kIndexFileName, kFileHeaderBytes);
  FlipByte(kDataFileName, kFileHeaderBytes);
  ASSERT_OK(cache().Forget(1));
  EXPECT_FALSE(HasBytesOf(folder.path(), 1));
}

TEST_F(ForgetTest, ErasesWhatAnInterruptedWriteLeftBehindAnotherUsersHeader) {
  Place(HistoryOf(2, 128), Tier::kSsd);
  StoreAndClose();
  std::string data = ReadWholeFile(data_file());
  data.replace(kFileHeaderBytes + 4 * image().image_bytes(), kSectorBytes,
               data.substr(kFileHeaderBytes, kSectorBytes));
  folder.Write(kDataFileName, data);
  fs::remove(index_file());
  ASSERT_OK(cache().Forget(1));
  EXPECT_FALSE(HasBytesOf(folder.path(), 1));
}

TEST_F(ForgetTest, PaddingCarriesNobodysBytesBackToTheDisk) {
  std::vector<std::byte> page(image().image_bytes(), std::byte{0xAB});
  image().Seal({}, page.data());
  EXPECT_EQ(page[image().LayerOffset(0) - 1], std::byte{0});
  EXPECT_EQ(page.back(), std::byte{0});
}

TEST_F(ForgetTest, VoidsEarlierStepsWhileThoseWhoShareKeepTheirLeases) {
  options.share_prefixes = true;
  Place(history, Tier::kSsd);
  const ToyHistory borrowed = {.user = 2, .tokens = history.tokens};
  ToyPass own = Begin({HistoryOf(1, 640)});
  ToyPass sharer = Begin({borrowed});
  ASSERT_OK(cache().Forget(1));
  EXPECT_OK(own.Finish());
  EXPECT_OK(sharer.Finish());
  EXPECT_EQ(sharer.replans(), 0);
  ASSERT_OK(cache().Flush());
  EXPECT_FALSE(HasBytesOf(folder.path(), 1));
  EXPECT_EQ(Serve(borrowed), (TokenCounts{.computed = 320}));
}

// The folder in tests/data was written by the first release. It must open for good, so never
// write it again; a new format adds a folder beside it.
TEST_F(RestartTest, FolderOfFormatVersion1Opens) {
  layout = {.num_layers = 2, .num_heads = 1, .head_dim = 4, .model_version = "fixture"};
  options.cache_namespace = "tenant";
  Size(64, 128, 6);
  fs::copy(RECKV_TEST_DATA_DIR "/ssd-format-1", folder.path());
  EXPECT_EQ(Inspect().format_version, 1);
  EXPECT_EQ(Inspect().damaged_records + Inspect().corrupt_blocks, 0);
  EXPECT_EQ(Serve(HistoryOf(7, 165)), (TokenCounts{.ssd = 160, .computed = 5}));
}

}  // namespace
}  // namespace reckv
