// A new kind of lower tier needs nothing but LowerTier. This one is memory that caches share.
#include <cstring>
#include <mutex>

#include "absl/container/flat_hash_map.h"
#include "runtime/tiers/lower_tier.h"
#include "tests/support/cache_test.h"

namespace reckv {
namespace {

struct SharedMemory {
  std::mutex mutex;
  absl::flat_hash_map<BlockKey, std::vector<std::byte>, BlockKeyHash> images;
  int erasures = 0;
};

class SharedMemoryTier final : public LowerTier {
 public:
  SharedMemoryTier(const LowerTierSetup& setup, SharedMemory& memory)
      : LowerTier({.source = Source::kRemote,
                   .shared = true,
                   .max_reads_in_flight = 8,
                   .max_writes_in_flight = 8}),
        context_(setup.context),
        memory_(memory),
        index_(
            links_.emplace_back(*this, 0, 1024, setup.policy, LinkMeter(1e9, 1e-6), context_.awake)
                .index) {}

  std::vector<BlockKey> Ask(std::span<const BlockInfo> blocks,
                            const AskDone& answered) override RECKV_NEEDS_LOCK {
    std::vector<BlockKey> keys;
    for (const BlockInfo& block : blocks) {
      Later([=, this, key = keys.emplace_back(block.key)]() RECKV_NEEDS_LOCK {
        if (const std::optional<SlotId> known = index_.Find(key)) index_.Drop(*known);
        if (const auto image = memory_.images.find(key); image != memory_.images.end()) {
          List(context_.FromStored(context_.image().ReadHeader(image->second.data()).value()));
        }
        answered(key, key);
      });
    }
    return keys;
  }

  void Read(const ReadRequest& request, ReadDone done) override {
    Later([=, this] {
      const auto image = memory_.images.find(request.slot.info().key);
      if (image == memory_.images.end()) return done(false);
      std::memcpy(request.image + request.begin, &image->second[request.begin],
                  request.end - request.begin);
      done(true);
    });
  }

  Interest InterestIn(const BlockInfo& block, Time /*now*/) override RECKV_NEEDS_LOCK {
    return Find(block.key) ? Interest::kNone : Interest::kWanted;
  }

  bool Write(Link& /*link*/, const Lease& page, std::byte* image, WriteDone done) override {
    Later([=, this, &page]() RECKV_NEEDS_LOCK {
      if (!context_.MayCopy(page)) return done(WriteOutcome::kFailed);
      memory_.images[page.info().key].assign(image, image + context_.image().image_bytes());
      List(page.info());
      done(WriteOutcome::kWritten);
    });
    return true;
  }

  Status Erase(const Owners& owners, ErasedBlocks& /*erased*/) override RECKV_MAY_YIELD {
    context_.Drop(index_, owners);
    const std::scoped_lock lock(memory_.mutex);
    absl::erase_if(memory_.images, [&](const auto& image) {
      return owners.Contains(ImageLayout::InfoOf(image.second).value().owner);
    });
    ++memory_.erasures;
    return {};
  }

  void Poll(Time /*now*/) override {
    const std::scoped_lock lock(memory_.mutex);
    for (const std::function<void()>& request : std::exchange(requests_, {})) request();
  }

 private:
  void Later(std::function<void()> request) {
    requests_.push_back(std::move(request));
    context_.scheduler.doorbell()->Ring();
  }
  void List(const BlockInfo& info) RECKV_NEEDS_LOCK {
    if (!context_.forgotten.InProgress(info.owner)) index_.Publish(index_.Allocate(), info);
  }

  Context& context_;
  SharedMemory& memory_;
  TierIndex& index_;
  std::vector<std::function<void()>> requests_;
};

class ThirdTierTest : public CacheTest {
 protected:
  KvCache OpenWithSharedMemory() {
    Platform platform = Must(Platform::For(options));
    platform.extra_tiers.emplace_back([this](const LowerTierSetup& setup) {
      return Result<std::unique_ptr<LowerTier>>(std::make_unique<SharedMemoryTier>(setup, memory));
    });
    return Must(CacheCore::Open(options, layout, platform));
  }
  TokenCounts ServeOn(KvCache& replica, const ToyHistory& history, const BeginOptions& begin = {}) {
    ToyPass pass(layout, {history});
    Must(pass.Begin(replica, begin));
    Must(pass.Finish());
    Must(replica.Flush());
    return pass.tokens();
  }

  SharedMemory memory;
};

TEST_F(ThirdTierTest, IsWrittenFoundLoadedVerifiedAndPrefetchedBelowTheSsd) {
  KvCache first = OpenWithSharedMemory();
  ServeOn(first, HistoryOf(1, 128));
  ServeOn(first, HistoryOf(2, 256));
  EXPECT_EQ(first.Stats().blocks.ssd, 12);
  ASSERT_EQ(memory.images.size(), 12);

  options.ssd_cache_dir = folder.path() / "second";
  KvCache second = OpenWithSharedMemory();
  EXPECT_EQ(ServeOn(second, HistoryOf(1, 256)), (TokenCounts{.remote = 128, .computed = 128}));
  second.Prefetch({2, HistoryOf(2, 256).tokens});
  ASSERT_OK(second.Flush());
  EXPECT_EQ(ServeOn(second, HistoryOf(2, 256)), (TokenCounts{.cpu = 256}));

  for (const Tier tier : {Tier::kGpu, Tier::kCpu}) ASSERT_OK(first.Evict(tier));
  EXPECT_EQ(ServeOn(first, HistoryOf(1, 256)), (TokenCounts{.ssd = 128, .remote = 128}));

  for (auto& [key, bytes] : memory.images) bytes[image().LayerOffset(1)] ^= std::byte{1};
  for (const Tier tier : {Tier::kGpu, Tier::kCpu, Tier::kSsd}) ASSERT_OK(second.Evict(tier));
  EXPECT_EQ(ServeOn(second, HistoryOf(2, 256)), (TokenCounts{.computed = 256}));
  EXPECT_GT(second.Stats().corrupt_blocks, 0);
}

TEST_F(ThirdTierTest, IsPricedByThePlannerAndErasedOnceForManyUsers) {
  Size(64, 0, 0);
  options.restore = Restore::kAuto;
  KvCache replica = OpenWithSharedMemory();
  for (const UserId user : {1, 2, 3}) ServeOn(replica, HistoryOf(user, 256));
  for (const double seconds_per_token : {1.0, 1e-12}) {
    ASSERT_OK(replica.Evict(Tier::kGpu));
    EXPECT_EQ(ServeOn(replica, HistoryOf(1, 256), {.cost = ComputeCost{seconds_per_token}}).remote,
              seconds_per_token == 1 ? 256 : 0);
  }
  ASSERT_OK(replica.ForgetUsers(std::array<UserId, 3>{1, 3, 1}));
  EXPECT_EQ(memory.erasures, 1);
  EXPECT_EQ(memory.images.size(), 8);
}

}  // namespace
}  // namespace reckv
