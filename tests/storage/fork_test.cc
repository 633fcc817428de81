// What a forked child gets of its parent's memory, files and rings.
#include <fcntl.h>
#include <sys/mman.h>

#include <optional>

#include "base/units.h"
#include "storage/arena.h"
#include "storage/io/file.h"
#include "storage/io/io_engine.h"
#include "tests/storage/child.h"
#include "tests/support/status.h"
#include "tests/support/temp_folder.h"

namespace reckv {
namespace {

// The addresses at which this process has rings mapped.
std::vector<void*> RingMappings() {
  std::vector<void*> starts;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find("[io_uring]") == std::string::npos) continue;
    std::sscanf(line.c_str(), "%p", &starts.emplace_back());
  }
  return starts;
}

int RingDescriptors() {
  int rings = 0;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    std::error_code closed;
    rings += std::filesystem::read_symlink(entry, closed) == "anon_inode:[io_uring]" ? 1 : 0;
  }
  return rings;
}

TEST(ForkTest, AChildHasZerosInPlaceOfATierAndKeepsOtherArenas) {
  Arena tier = Must(Arena::MapForBlocks(4 * kMiB + 1));
  const Arena weights = Must(Arena::Map(kMiB));
  tier.bytes().back() = weights.bytes().back() = std::byte{1};
  EXPECT_TRUE(PassesInChild([&] {
    EXPECT_EQ(tier.bytes().back(), std::byte{0});
    EXPECT_EQ(weights.bytes().back(), std::byte{1});
    tier.bytes().back() = std::byte{2};
    tier = Arena();
  }));
  EXPECT_EQ(tier.bytes().back(), std::byte{1});
}

TEST(ForkTest, AChildCannotWriteItsParentsFileAndClosesNothingElse) {
  const TempFolder folder;
  std::optional<File> file = Must(File::Open(folder.Write("file", "parent"), O_RDWR));
  EXPECT_TRUE(PassesInChild([&] {
    EXPECT_FALSE(file->Write(0, std::as_bytes(std::span("child"))).ok());
    const int own = open(folder.path().c_str(), O_RDONLY);
    file.reset();
    EXPECT_NE(fcntl(own, F_GETFD), -1);
  }));
  EXPECT_EQ(ReadWholeFile(folder.path() / "file"), "parent");
}

TEST(ForkTest, ADescriptorThatReusesAClosedFilesNumberIsInherited) {
  const TempFolder folder;
  const std::filesystem::path path = folder.Write("file", "");
  const int number = Must(File::Open(path, O_RDWR)).fd();
  ASSERT_EQ(open(path.c_str(), O_RDWR), number);
  EXPECT_TRUE(PassesInChild([&] { EXPECT_EQ(write(number, "x", 1), 1); }));
  close(number);
}

TEST(ForkTest, AChildHasNoHoldOnARingAndUnmapsNothingInItsPlace) {
  const Arena memory = Must(Arena::MapForBlocks(kMiB));
  auto engine = OpenUringEngine({Must(Doorbell::Create()), {memory.bytes()}});
  if (!engine.ok()) GTEST_SKIP() << engine.status().message();
  const std::vector<void*> rings = RingMappings();
  ASSERT_FALSE(rings.empty());
  ASSERT_EQ(RingDescriptors(), 1);
  EXPECT_TRUE(PassesInChild([&] {
    EXPECT_EQ(RingDescriptors(), 0);
    EXPECT_THAT(RingMappings(), testing::IsEmpty());
    void* const other = mmap(rings[0], 1, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    engine->reset();
    EXPECT_EQ(msync(other, 1, MS_ASYNC), 0);
  }));
}

}  // namespace
}  // namespace reckv
