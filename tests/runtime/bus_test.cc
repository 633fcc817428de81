// What a device with a copy engine is given, in what order, and how often it is asked about it.
#include <list>

#include "device/copy_planner.h"
#include "tests/support/cache_test.h"

namespace reckv {
namespace {

using std::chrono::milliseconds;

class BusTest : public CacheTest {
 protected:
  BusTest() {
    machine.emplace(/*seed=*/1);
    Size(64, 128, 0);
  }
  void TearDown() override {
    machine->uploads_hang = false;
    machine->on_copy = nullptr;
    machine->in_driver = nullptr;
  }

  // Puts users on the host, with 12 MiB each. Nothing checks their pages, which takes time.
  void StoreLargeUsers(int users) {
    layout.head_dim = 512;
    Size(32 * users, 32 * users, 0);
    for (UserId user = 0; user < users; ++user) Must(BeginLarge(user).Commit());
    Must(cache().Evict(Tier::kGpu));
  }
  Step BeginLarge(UserId user, const BeginOptions& begin = {}) {
    return Must(cache().Begin(std::array{History{user, HistoryOf(user, 1024).tokens}}, begin));
  }
};

TEST_F(BusTest, AStepIsLoadedOnlyOnceItsLastLayerHasArrived) {
  const ToyHistory history = HistoryOf(1, 256);
  Place(history, Tier::kCpu);
  machine->uploads_hang = true;
  int calls = 0;
  const ToyPass first = Begin({history}, {.on_loaded = [&] { ++calls; }});
  machine->Run(milliseconds(1));
  ASSERT_EQ(stats().bytes_loaded, 8 * 3 * image().layer_bytes());
  const ToyPass joiner = Begin({history}, {.on_loaded = [&] { ++calls; }});
  machine->Run(milliseconds(1));
  EXPECT_EQ(calls, 0);
  machine->uploads_hang = false;
  machine->Run(milliseconds(1));
  EXPECT_EQ(calls, 2);
}

TEST_F(BusTest, TheBusGetsTheOldestStepsLayersFirstAndOnlyAFewAtOnce) {
  StoreLargeUsers(3);
  std::vector<std::pair<int, int>> sent;  // Steps and layers. Each step has 32 pages, in order.
  machine->on_copy = [&](bool /*up*/, std::span<const HostCopy> copies) {
    for (const HostCopy& copy : copies) sent.emplace_back(copy.page / 32, copy.layer);
  };
  machine->uploads_hang = true;
  std::vector<UserId> loaded;
  std::list<Step> steps;
  for (UserId user = 0; user < 3; ++user)
    steps.push_back(BeginLarge(user, {.on_loaded = [&, user] { loaded.push_back(user); }}));
  machine->Run(milliseconds(1));
  EXPECT_EQ(sent.size() * image().layer_bytes(), 8 * kMiB);
  machine->uploads_hang = false;
  machine->Run(milliseconds(5));
  EXPECT_EQ(sent.size(), 3 * 32 * 3);
  EXPECT_TRUE(std::ranges::is_sorted(sent));
  EXPECT_THAT(loaded, testing::ElementsAre(0, 1, 2));
}

TEST_F(BusTest, AHistoryTakesACopyForEachLayerUnderEveryCodecAlsoInPagesThatOthersHad) {
  layout = {4, 1, 16, DType::kFp32, "toy", 0, {.width = 16}};
  for (const OffloadCodec codec :
       {OffloadCodec::kNone, OffloadCodec::kInt4, OffloadCodec::kInputs}) {
    Close();
    options.offload_codec = codec;
    Size(32, 64, 0);
    PoolShape shape = Must(ShapeOf(options, layout));
    shape.pages = 32;
    std::array<size_t, 2> copies = {};
    machine->on_copy = [&](bool up, std::span<const HostCopy> layers) {
      copies[up ? 1 : 0] += CopyPlanner::CountCopies(CopyPlanner(shape).Plan(up, layers, {}));
    };
    for (const UserId user : {0, 1, 2, 3, 4, 5, 2, 3, 4}) {
      ToyPass pass(layout, {HistoryOf(user, 16 * 32)});
      pass.SuitCodecs();
      ASSERT_OK(pass.Begin(cache()));
      ASSERT_OK(pass.Finish());
      machine->Run(milliseconds(1));
    }
    // So small a pool lets write-backs hold only half of a history's inputs at once.
    EXPECT_EQ(copies[0], (shape.stores_inputs() ? 12 : 6) * shape.stored_layers()) << NameOf(codec);
    EXPECT_EQ(copies[1], 3 * shape.stored_layers()) << NameOf(codec);
  }
}

TEST_F(BusTest, ARequestPollsOnlyForItsOwnUsersCommit) {
  FakeStream* const stream = machine->NewStream();
  const ToyHistory history = HistoryOf(1, 256);
  ToyPass pass(layout, {history}, stream);
  ASSERT_OK(pass.Begin(cache()));
  ASSERT_OK(pass.Finish());
  stream->Synchronize();
  int polls = 0;
  machine->in_driver = [&] { ++polls; };
  const ToyHistory other = HistoryOf(2, 256);
  ASSERT_OK(cache().Peek({other.user, other.tokens}));
  const ToyPass bystander = Begin({other});
  EXPECT_EQ(polls, 0);
  EXPECT_TRUE(Must(cache().Peek({history.user, history.tokens})).back().on_gpu);
  EXPECT_EQ(polls, 1);
  machine->in_driver = nullptr;
}

}  // namespace
}  // namespace reckv
