// The engine when allocations fail. This program replaces the allocator, so it has no other test.
#include <atomic>
#include <cstdlib>
#include <new>

#include "tests/serving/engine_test.h"

namespace {

// Once this many more allocations have succeeded, every one fails.
std::atomic<int64_t> allocations_left = INT64_MAX;

}  // namespace

[[gnu::noinline]] void* operator new(size_t bytes) {
  void* const memory = allocations_left-- > 0 ? std::malloc(std::max<size_t>(bytes, 1)) : nullptr;
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
void* operator new(size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  return std::malloc(bytes);
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t /*bytes*/) noexcept {
  std::free(memory);
}

namespace reckv {
namespace {

TEST(OutOfMemoryTest, EveryRequestEndsOnceWhereverMemoryRunsOut) {
  const Options options = CpuOptions();
  const Model model = MakeModel(1, options);
  std::mt19937_64 random(1);
  const Request user = RandomRequest(WeightsOf(model), 70, 3, random);
  const Answer expected = Must(model.forward_nokvcache({&user, 1}))[0];
  constexpr int kRequests = 4;
  int answered_in_a_row = 0;
  for (int64_t allocations = 0; answered_in_a_row < 3; allocations += 1 + allocations / 30) {
    KvCache cache = Must(KvCache::Open(options, model.kv_layout()));
    Engine engine = Must(Engine::Start(model, &cache, options));
    std::vector<Request> requests(kRequests, user);
    ++requests.back().user;
    std::atomic<int> ends = 0;
    std::atomic<int> right = 0;
    std::vector<Engine::Done> callbacks(kRequests, [&](Result<Answer> answer) {
      ++ends;
      right += answer.ok() && answer->logits == expected.logits ? 1 : 0;
      if (answer.ok() ? answer->logits != expected.logits
                      : answer.status().code() != StatusCode::kResourceExhausted) {
        ends = -100;
      }
    });

    allocations_left = allocations;
    for (int i = 0; i < kRequests; ++i)
      engine.Submit(std::move(requests[i]), kNoDeadline, std::move(callbacks[i]));
    while (ends >= 0 && ends < kRequests) std::this_thread::yield();
    allocations_left = INT64_MAX;
    // The cache may have failed for good, and the engine then does without it.
    EXPECT_EQ(Must(engine.Submit(user).answer.get()).logits, expected.logits);
    engine.Close();
    ASSERT_EQ(ends, kRequests) << "after " << allocations << " allocations";
    answered_in_a_row = right == kRequests ? answered_in_a_row + 1 : 0;
  }
}

TEST(OutOfMemoryTest, SpareWorkGivesEverythingBackWhereverMemoryRunsOut) {
  const Options options = CpuOptions();
  const Model model = MakeModel(1, options);
  std::mt19937_64 random(1);
  const Request user = RandomRequest(WeightsOf(model), 70, 3, random);
  const Answer expected = Must(model.forward_nokvcache({&user, 1}))[0];
  serving::DeviceUse& use = serving::DeviceUse::Of(-1);
  bool ran_out = true;
  for (int64_t allocations = 0; ran_out; allocations += 1 + allocations / 30) {
    SCOPED_TRACE(testing::Message() << "after " << allocations << " allocations");
    KvCache cache = Must(KvCache::Open(options, model.kv_layout()));
    Engine engine = Must(Engine::Start(model, &cache, options));
    Request announced = user;

    allocations_left = allocations;
    const bool accepted = engine.Prefetch(std::move(announced)).ok();
    while (engine.Stats().prefetches.pending > 0) std::this_thread::yield();
    ran_out = allocations_left.exchange(INT64_MAX) < 0;
    EXPECT_EQ(Must(engine.Submit(user).answer.get()).logits, expected.logits);
    engine.Close();
    const PrefetchStats stats = engine.Stats().prefetches;
    EXPECT_EQ(stats.used + stats.wasted + stats.dropped, accepted ? 1 : 0);
    EXPECT_FALSE(use.wanted() || use.holds_pages());
    ASSERT_TRUE(use.TakeTurn(Time(), [] { return false; }));
    use.EndTurn();
  }
}

}  // namespace
}  // namespace reckv
