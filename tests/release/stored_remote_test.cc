// Values that release 320eca2 put in Redis must keep serving, and Forget must keep finding them.
// Never edit this file to follow a change of the format: releases share a store.
#include <fstream>
#include <sstream>

#include "tests/release/caller.h"
#include "tests/remote/redis_server.h"

namespace release {
namespace {

class RemoteValuesOfRelease : public ReleaseTest {
 protected:
  void SetUp() override {
    if (!reckv::HaveRedisServer()) GTEST_SKIP() << "redis-server is not installed";
  }

  // Each file of the fixture is one value. Its name is the key, with '_' for ':'.
  void ExpectHitAndForget(const char* fixture, float max_error) {
    const reckv::RedisServer server;
    for (const fs::path& file : fs::directory_iterator(kStored / fixture)) {
      std::string key = file.filename();
      std::ranges::replace(key, '_', ':');
      std::ostringstream value;
      value << std::ifstream(file, std::ios::binary).rdbuf();
      server.Call({"SET", key, value.str()});
    }
    options.remote_url = "redis://" + server.address();
    reckv::KvCache cache = Require(reckv::KvCache::Open(options, kLayout));
    const Served served = Serve(cache, 7, 128);
    EXPECT_EQ(served.tokens, (reckv::TokenCounts{.remote = 128}));
    EXPECT_LE(served.worst_error, max_error);
    Require(cache.Forget(7));
    EXPECT_THAT(server.Keys(), testing::IsEmpty());
  }
};

TEST_F(RemoteValuesOfRelease, Exact) { ExpectHitAndForget("remote-exact", 0); }

TEST_F(RemoteValuesOfRelease, Int8InANamespace) {
  options.offload_codec = reckv::OffloadCodec::kInt8;
  options.cache_namespace = "shop";
  ExpectHitAndForget("remote-int8", 1.02 / 255);
}

}  // namespace
}  // namespace release
