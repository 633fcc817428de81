// Reads of neighbouring bytes as one request, on the real engines.
#include <fcntl.h>

#include <algorithm>
#include <numeric>

#include "storage/arena.h"
#include "storage/io/file.h"
#include "storage/io/io_queue.h"
#include "tests/support/status.h"
#include "tests/support/temp_folder.h"

namespace reckv {
namespace {

// Reads sector i of a file of 14 and a half into sector `places[i]` of memory.
void ReadSectorsInto(const std::vector<int>& places, IoEngineKind kind, bool direct) {
  constexpr int kWholeSectors = 14;
  const TempFolder folder;
  const Arena memory = Must(Arena::Map(places.size() * kSectorBytes));
  const auto sector = [&](int nth) {
    return memory.bytes().subspan(nth * kSectorBytes, kSectorBytes);
  };
  File file = Must(File::Open(folder.path() / "data", O_RDWR | O_CREAT));
  for (int i = 0; i <= kWholeSectors; ++i) std::ranges::fill(sector(i), std::byte(i + 1));
  Must(file.Write(0, memory.bytes().first(kWholeSectors * kSectorBytes + kSectorBytes / 2)));
  std::ranges::fill(memory.bytes(), std::byte{0});
  if (direct) static_cast<void>(file.TryDirectIo());

  const IoEngineSetup setup = {Must(Doorbell::Create()), {memory.bytes()}};
  IoQueue io(Must(OpenIoEngine(kind, setup)));
  std::vector<int> errors(places.size(), -1);
  for (size_t i = 0; i < places.size(); ++i) {
    io.AddMergeable({.fd = file.fd(), .offset = i * kSectorBytes, .bytes = sector(places[i])},
                    [&errors, i](int error) { EXPECT_EQ(std::exchange(errors[i], error), -1); });
  }
  EXPECT_EQ(io.TakeBatch(), 2);
  for (io.SubmitBatch(); io.pending() > 0; io.Submit()) {
    if (!io.Poll()) setup.doorbell->Wait(std::chrono::milliseconds(100));
  }
  for (int i = 0; i < kWholeSectors; ++i) {
    EXPECT_EQ(errors[i], 0);
    EXPECT_EQ(std::ranges::count(sector(places[i]), std::byte(i + 1)), kSectorBytes);
  }
  EXPECT_EQ(std::ranges::count(errors, kEndOfFile), 2);
}

TEST(MergedReadsTest, EachPartLandsInItsPlaceAndOnlyThosePastTheEndFail) {
  std::vector<int> in_order(16);
  std::iota(in_order.begin(), in_order.end(), 0);
  const std::vector<int> scattered = {4, 5, 0, 9, 10, 11, 3, 2, 15, 1, 6, 7, 14, 8, 13, 12};
  for (const IoEngineKind kind : {IoEngineKind::kAuto, IoEngineKind::kThreads}) {
    for (const bool direct : {false, true}) {
      ReadSectorsInto(in_order, kind, direct);
      ReadSectorsInto(scattered, kind, direct);
    }
  }
}

}  // namespace
}  // namespace reckv
