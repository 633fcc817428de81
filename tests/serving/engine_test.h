// The engine over the real model, cache and disk.
#pragma once

#include <gmock/gmock.h>

#include "reckv/engine.h"
#include "serving/spare/device_use.h"
#include "tests/hstu/model_test.h"

namespace reckv {

// While it lives, the device looks as if another engine's requests kept it busy.
class BusyDevice {
 public:
  explicit BusyDevice(int cuda_ordinal = -1) : use_(serving::DeviceUse::Of(cuda_ordinal)) {
    use_.SetWanted(true);
  }
  ~BusyDevice() { use_.SetWanted(false); }
  BusyDevice(const BusyDevice&) = delete;
  BusyDevice& operator=(const BusyDevice&) = delete;

 private:
  serving::DeviceUse& use_;
};

template <typename Condition>
void Await(Condition holds) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(50);
  while (!holds() && std::chrono::steady_clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  EXPECT_TRUE(holds());
}

inline PrefetchStats AwaitPrefetches(const Engine& engine) {
  Await([&] { return engine.Stats().prefetches.pending == 0; });
  return engine.Stats().prefetches;
}

class EngineTest : public ModelTest {
 protected:
  Engine Start(const KvCache* cache, const Options& options) const {
    return Must(Engine::Start(model_, cache, options));
  }

  // Submits them all, and then checks each answer against the request alone and uncached.
  TokenCounts Serve(Engine& engine, const std::vector<Request>& requests) const {
    std::vector<Engine::Submission> submissions;
    submissions.reserve(requests.size());
    for (const Request& request : requests) submissions.push_back(engine.Submit(request));
    TokenCounts total;
    for (size_t i = 0; i < requests.size(); ++i) {
      const Answer answer = Must(submissions[i].answer.get());
      const Answer plain = Must(twin_.forward_nokvcache({&requests[i], 1}))[0];
      EXPECT_TRUE(LogitsIdentical(answer.logits, plain.logits)) << "request " << i;
      EXPECT_EQ(answer.ranked, plain.ranked);
      total += answer.tokens;
    }
    return total;
  }

  std::vector<Request> NewUsers(int count, int events) {
    std::vector<Request> users(count);
    for (Request& user : users) user = NewRequest(events);
    return users;
  }

  // A cache whose SSD has `user`, and would take half a minute to read it.
  KvCache WithSlowUser(const Request& user, Options& options) const {
    options = SsdOptions();
    {
      KvCache cache = Open(options);
      Score({user}, cache);
      EXPECT_OK(cache.Flush());
    }
    options.ssd_read_mb_per_s = 0.002;
    return Open(options);
  }
};

}  // namespace reckv
