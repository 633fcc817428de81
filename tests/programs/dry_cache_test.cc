// The simulation's DryCache against a real cache on the fake machine, request by request.
#include "benchmarks/sizing/dry_cache.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>
#include <utility>
#include <vector>

#include "base/hash.h"
#include "tests/support/cache_test.h"

namespace reckv::bench {
namespace {

constexpr int kPage = 4;  // Tokens.
constexpr int kRequests = 120;

// So few that the time which a request takes adds nothing to a write budget.
constexpr double kRequestsPerDay = 40.5;

// Mostly a dozen regulars, some more often than others, and now and then a one-time visitor.
UserId NextUser(std::mt19937_64& random, int request) {
  if (random() % 5 == 0) return 100 + request;
  const uint64_t one = random() % 12;
  return static_cast<UserId>(std::min(one, random() % 12));
}

// Histories of `least_pages` to `most_pages` that grow, and start with one of two shared pages.
std::vector<ToyHistory> GrowingHistories(int least_pages, int most_pages) {
  std::mt19937_64 random(1);
  std::vector<ToyHistory> requests;
  for (int i = 0; i < kRequests; ++i) {
    const UserId user = NextUser(random, i);
    const int64_t growth = user * 7 % ((most_pages - least_pages) * int64_t{kPage}) +
                           std::ranges::count(requests, user, &ToyHistory::user);
    requests.push_back(
        HistoryOf(user, std::min<int64_t>(least_pages * kPage + growth, most_pages * kPage)));
    std::ranges::copy(HistoryOf(1000 + user % 2, kPage).tokens, requests.back().tokens.begin());
  }
  return requests;
}

// A host tier that holds a whole number of these has all of a history or none of it. A load from
// both the host and the SSD would not do, since what it evicts depends on which blocks come first.
std::vector<ToyHistory> EqualHistories(int pages) {
  std::mt19937_64 random(2);
  std::vector<ToyHistory> requests;
  requests.reserve(kRequests);
  for (int i = 0; i < kRequests; ++i) {
    requests.push_back(HistoryOf(NextUser(random, i), size_t{kPage} * pages));
  }
  return requests;
}

std::vector<uint64_t> KeysOf(const ToyHistory& history) {
  std::vector<uint64_t> keys;
  for (size_t end = kPage; end <= history.tokens.size(); end += kPage) {
    keys.push_back(Hash64(std::as_bytes(std::span(history.tokens).first(end)), 0));
  }
  return keys;
}

std::array<uint64_t, 3> ByTier(const BlockCounts& counts) {
  return {counts.gpu, counts.cpu, counts.ssd};
}

class DryCacheTest : public CacheTest {
 protected:
  DryCacheTest() {
    options.page_size = kPage;
    options.share_prefixes = true;  // KeysOf leaves out the user.
    options.prefix_cache_min_tokens = 2 * kPage;
  }

  // Half of a day's budget may go at once, and the rest accrues at one block for each request. The
  // half block keeps its level away from the points where a write is only just admitted.
  void LimitWrites(SsdAdmission admission) {
    options.ssd_admission = admission;
    options.ssd_write_gb_per_day = 2 * kRequestsPerDay * ToGiB(image().image_bytes());
  }

  // Serves `requests` from new caches of both kinds, and gives the real one's statistics.
  CacheStats ServeBoth(const std::vector<ToyHistory>& requests) {
    Close();
    const TempFolder empty;
    options.ssd_cache_dir = empty.path();
    machine.emplace(++seed_);
    const DryCache::Config setup = DryCache::Config::Of(options, layout, Costs(), UINT32_MAX);
    EXPECT_EQ(ByTier(setup.capacity), ByTier(stats().capacity_blocks));
    DryCache dry(options, setup);
    simulated = {};
    splits = 0;
    CacheStats real = stats();
    for (size_t i = 0; i < requests.size() && !HasFailure(); ++i) {
      SCOPED_TRACE(testing::Message() << "request " << i);
      const ToyHistory& history = requests[i];
      const std::vector<uint64_t> keys = KeysOf(history);
      const DryCache::Outcome outcome =
          dry.Serve({.user = history.user,
                     .tokens = static_cast<int32_t>(history.tokens.size()),
                     .keys = keys},
                    cost, machine->now());
      const TokenCounts tokens = ServeReal(history);
      const CacheStats before = std::exchange(real, stats());
      simulated += outcome.tokens;
      if (!exact) continue;

      EXPECT_EQ(outcome.tokens, tokens);
      EXPECT_EQ(outcome.blocks_recomputed_by_choice,
                real.blocks_recomputed_by_choice - before.blocks_recomputed_by_choice);
      EXPECT_EQ(outcome.ssd_blocks_written * setup.ssd_block_bytes,
                real.ssd_bytes_written - before.ssd_bytes_written);
      EXPECT_EQ(ByTier(dry.blocks()), ByTier(real.blocks));
      EXPECT_EQ(ByTier(dry.evicted_blocks()), ByTier(real.evicted_blocks));
      if (outcome.blocks_recomputed_by_choice > 0 && outcome.tokens.ssd > 0) ++splits;
    }
    Close();
    return real;
  }

  ComputeCost cost = {.seconds_per_token = 1e-3};
  bool exact = true;  // Whether every count must be equal after every request.
  TokenCounts simulated;
  int splits = 0;  // Requests that loaded some of their blocks on the SSD and recomputed others.

 private:
  TokenCounts ServeReal(const ToyHistory& history) {
    const Time next = machine->now() + FromSeconds(86400 / kRequestsPerDay);
    machine->disk_bytes_per_second = 1e9;
    ToyPass pass(layout, {history});
    if (RoundingOf(options.offload_codec) != OffloadCodec::kNone) pass.SuitCodecs();
    Must(pass.Begin(cache(), {.cost = cost}));
    Must(pass.Finish());
    // So slow that its jitter cannot reorder writes, which would change what the SSD evicts next.
    machine->disk_bytes_per_second = 4e6;
    CacheCore::Of(cache()).DrainWriteBacks();
    machine->StopProcess(next - machine->now());
    machine->platform().scheduler->Now();  // The stop takes effect at a look at the clock.
    return pass.tokens();
  }

  uint64_t seed_ = 0;
};

TEST_F(DryCacheTest, AgreesOnTheFloorsAndAHostTier) {
  Size(30, 60, 0);
  const CacheStats real = ServeBoth(GrowingHistories(1, 12));
  EXPECT_GT(real.misses_short_prefix, 0);
  EXPECT_GT(real.misses_short_lcp, 0);
  EXPECT_GT(real.tokens.cpu, 0);
  EXPECT_GT(real.evicted_blocks.cpu, 0);
}

TEST_F(DryCacheTest, AgreesOnAnSsdThatEvicts) {
  Size(30, 0, 70);
  const CacheStats real = ServeBoth(GrowingHistories(4, 12));
  EXPECT_GT(real.tokens.ssd, 0);
  EXPECT_GT(real.evicted_blocks.ssd, 70);
}

TEST_F(DryCacheTest, AgreesOnThreeTiersThatAllEvict) {
  layout.dtype = DType::kFp32;
  for (const OffloadCodec codec : {OffloadCodec::kNone, OffloadCodec::kInt8}) {
    options.offload_codec = codec;
    Size(2 * 8 + 3, 4 * 8, 9 * 8 + 5);
    const CacheStats real = ServeBoth(EqualHistories(8));
    EXPECT_GT(std::min({real.tokens.gpu, real.tokens.cpu, real.tokens.ssd}), 0);
    EXPECT_GT(std::ranges::min(ByTier(real.evicted_blocks)), 0);
  }
}

TEST_F(DryCacheTest, AgreesOnAHostTierSmallerThanThePool) {
  Size(8 * 8, 2 * 8, 400);
  const CacheStats real = ServeBoth(EqualHistories(8));
  EXPECT_GT(std::min(real.tokens.gpu, real.tokens.ssd), 0);
  EXPECT_GT(real.evicted_blocks.cpu, 0);
}

// This policy compares ages, which count the blocks published. So its choice between two that are
// nearly tied depends on how many writes a real cache has in flight.
TEST_F(DryCacheTest, ComesCloseUnderWeightedEvictionBelowThePool) {
  options.eviction = Eviction::kWeighted;
  exact = false;
  Size(20, 40, 90);
  const CacheStats real = ServeBoth(GrowingHistories(4, 12));
  EXPECT_GT(std::ranges::min(ByTier(real.evicted_blocks)), 0);
  for (const auto from : {&TokenCounts::cpu, &TokenCounts::ssd, &TokenCounts::computed}) {
    EXPECT_NEAR(simulated.*from, real.tokens.*from, 0.1 * real.tokens.*from);
  }
}

TEST_F(DryCacheTest, AgreesOnAWriteBudgetUnderEitherAdmission) {
  for (const Eviction eviction : {Eviction::kLru, Eviction::kWeighted}) {
    options.eviction = eviction;
    Size(30, 0, 600);
    const std::vector<ToyHistory> requests = GrowingHistories(4, 12);
    options.ssd_write_gb_per_day = 0;
    const CacheStats unlimited = ServeBoth(requests);
    LimitWrites(SsdAdmission::kAll);
    const CacheStats all = ServeBoth(requests);
    LimitWrites(SsdAdmission::kReturning);
    const CacheStats returning = ServeBoth(requests);
    for (const CacheStats* limited : {&all, &returning}) {
      EXPECT_GT(limited->ssd_blocks_refused, 0);
      EXPECT_LT(limited->ssd_bytes_written, unlimited.ssd_bytes_written);
      EXPECT_GT(limited->tokens.ssd, 0);
    }
    EXPECT_NE(all.tokens, returning.tokens);
  }
}

TEST_F(DryCacheTest, AgreesOnRefusedBlocksThatTheHostTierOffersAgain) {
  LimitWrites(SsdAdmission::kReturning);
  Size(2 * 8, 5 * 8, 400);
  const CacheStats real = ServeBoth(EqualHistories(8));
  EXPECT_GT(real.ssd_blocks_refused, 0);
  EXPECT_GT(std::min(real.tokens.cpu, real.tokens.ssd), 0);
}

class DryCacheAutoTest : public DryCacheTest {
 protected:
  // A block takes 0.1 s to load, far above anything that the cache measures of the fake disk. The
  // first five of a history are quicker to compute, and none is within 8 ms of a tie.
  DryCacheAutoTest() {
    options.restore = Restore::kAuto;
    options.ssd_read_mb_per_s = static_cast<double>(image().image_bytes()) / 0.1 / kMiB;
    cost = {.seconds_per_token = 0.5e-3, .seconds_per_token_pair = 0.02 / (kPage * kPage)};
  }

  // Each request leaves fewer than 8 pages of the pool. With more, a cache that recomputes by
  // choice would now and then evict some to measure the bus.
  CacheStats ServeBothWithSsdOf(int blocks) {
    Size(17, 0, blocks);
    return ServeBoth(GrowingHistories(10, 16));
  }
};

TEST_F(DryCacheAutoTest, AgreesOnWhatToLoadAndWhatToRecompute) {
  const CacheStats real = ServeBothWithSsdOf(600);
  EXPECT_GT(splits, kRequests / 4);
  EXPECT_EQ(real.replans, 0);
}

TEST_F(DryCacheAutoTest, AgreesOnWhatRestoringInputsCosts) {
  layout.inputs.width = layout.num_heads * layout.head_dim;
  options.offload_codec = OffloadCodec::kInputs;
  options.ssd_read_mb_per_s = static_cast<double>(image().image_bytes()) / 0.1 / kMiB;
  cost.seconds_per_token += cost.restore_seconds_per_token = 0.2e-3;
  ServeBothWithSsdOf(600);
  EXPECT_GT(splits, 0);
}

TEST_F(DryCacheAutoTest, AgreesWhileTheSsdAlsoRefusesAndEvicts) {
  LimitWrites(SsdAdmission::kReturning);
  const CacheStats real = ServeBothWithSsdOf(90);
  EXPECT_GT(splits, 0);
  EXPECT_GT(real.ssd_blocks_refused, 0);
  EXPECT_GT(real.evicted_blocks.ssd, 0);
}

}  // namespace
}  // namespace reckv::bench
