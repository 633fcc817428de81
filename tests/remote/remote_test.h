// A fixture for caches that share a real store. Every page that they serve is checked.
#pragma once

#include <mutex>

#include "tests/remote/redis_server.h"
#include "tests/support/cache_test.h"

namespace reckv {

class RemoteTest : public CacheTest {
 protected:
  // Nothing times out by accident on a busy machine. Tests of timeouts lower it.
  RemoteTest() {
    Size(64, 128, 0);
    options.load_timeout_ms = 20000;
    SetLogSink([this](LogLevel, std::string_view line) {
      const std::scoped_lock lock(log_mutex_);
      log.append(line).push_back('\n');
    });
  }
  ~RemoteTest() override { Close(); }
  void SetUp() override {
    if (!HaveRedisServer()) GTEST_SKIP() << "redis-server is not installed";
  }

  KvCache OpenReplica() { return Must(KvCache::Open(options, layout)); }
  TokenCounts ServeOn(KvCache& replica, const ToyHistory& history) {
    ToyPass pass(layout, {history});
    Must(pass.Begin(replica));
    Must(pass.Finish());
    return pass.tokens();
  }
  // Writes `history` through a cache that then closes.
  void Share(const ToyHistory& history) {
    KvCache replica = OpenReplica();
    ServeOn(replica, history);
    Must(replica.Flush());
  }
  void DropLocalCopies() {
    for (const Tier tier : {Tier::kGpu, Tier::kCpu, Tier::kSsd}) Must(cache().Evict(tier));
  }
  TokenCounts ServeCold(const ToyHistory& history, const BeginOptions& begin = {}) {
    DropLocalCopies();
    return Serve(history, begin);
  }
  void AwaitServersDown(uint64_t count) {
    Eventually("had " + std::to_string(count) + " servers down",
               [&] { return stats().remote_servers_down == count; });
  }

  const ToyHistory history = HistoryOf(7, 1024);  // 32 blocks.

 private:
  std::mutex log_mutex_;
};

}  // namespace reckv
