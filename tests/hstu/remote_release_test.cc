#include "tests/remote/redis_server.h"
#include "tests/support/release_property.h"

namespace reckv {
namespace {

TEST(RemoteReleaseTest, AnotherReplicaKeepsExactlyTheBlocksThatAReleaseLeavesAlone) {
  if (!HaveRedisServer()) GTEST_SKIP() << "redis-server is not installed";
  const RedisServer server;
  for (uint64_t seed = 1000; seed < 1030 && !HasFailure(); ++seed)
    ReleaseProperty::Check(seed, "cpu", "redis://" + server.address());
}

}  // namespace
}  // namespace reckv
