// A cluster behind one address, which leads each new connection to another node.
#include "tests/remote/forwarder.h"
#include "tests/remote/redis_store_test.h"

namespace reckv {
namespace {

class BalancerTest : public RedisStoreTest {
 protected:
  // A cluster of one node, which does not know its own address.
  struct LoneNode : RedisServer {
    explicit LoneNode(std::string settings = "")
        : RedisServer(Mode::kCluster, std::move(settings)) {
      Call({"CLUSTER", "ADDSLOTSRANGE", "0", "16383"});
    }
  };

  // So many keys reach each of three primaries.
  static constexpr size_t kKeys = 24;

  void StoreAndRead() {
    for (uint64_t key = 0; key < kKeys; ++key) {
      AwaitStored(key);
      EXPECT_EQ(Do(Op::kRead, key), RemoteOutcome::kDone);
    }
  }
};

// A cluster takes seconds to form, so this is one story.
TEST_F(BalancerTest, AClusterIsFoundSweptAndFoundAgain) {
  const LoneNode successor("cluster-announce-ip 127.0.0.1\n");
  const RedisServer newcomer(RedisServer::Mode::kCluster);
  const ReservedPort dead;
  RedisServers nodes(/*with_replica=*/true);
  Forwarder balancer({nodes[3].port(), nodes[0].port(), nodes[1].port(), nodes[2].port()});
  ASSERT_OK(Open(balancer.address()));
  EXPECT_EQ(store->nodes_down(), 0);
  StoreAndRead();
  EXPECT_EQ(nodes.CountKeys(), kKeys);

  // No block depends on the balancer.
  balancer.Balance({dead.text(), newcomer.port(), nodes[3].port(), nodes[1].port()});
  balancer.Cut();
  EXPECT_OK(Sweep());
  EXPECT_EQ(nodes.CountKeys(), 0);
  EXPECT_EQ(store->outages(), 0);
  EXPECT_EQ(TimesLogged("out of service"), 0);

  nodes[0].Kill();
  EXPECT_TRUE(Fails(Sweep(), StatusCode::kUnavailable, nodes[0].address()));
  nodes[3].Call({"CLUSTER", "FAILOVER", "TAKEOVER"});
  StoreAndRead();
  Eventually("swept", [&] { return Sweep().ok(); });
  for (size_t i = 1; i < 4; ++i) EXPECT_THAT(nodes[i].Keys(), testing::IsEmpty());

  // Every node moves. The balancer first offers one that has no map to give, and then a dead one.
  balancer.Balance({newcomer.port(), dead.text(), successor.port()});
  for (size_t i = 1; i < 4; ++i) nodes[i].Kill();
  StoreAndRead();
  EXPECT_EQ(successor.Keys().size(), kKeys);
  EXPECT_EQ(store->nodes_down(), 0);
}

TEST_F(BalancerTest, ALoneNodeIsReachedWhereItWasAskedAndASweepFollowsTheAddress) {
  const ReservedPort behind_the_proxy;
  const LoneNode first("cluster-announce-port " + behind_the_proxy.text() + "\n");
  const LoneNode second("cluster-announce-ip 127.0.0.1\n");
  Forwarder balancer(first);
  ASSERT_OK(Open(balancer.address()));
  AwaitStored(0);
  const std::string key = first.Keys().at(0);
  EXPECT_OK(Sweep());
  EXPECT_THAT(first.Keys(), testing::IsEmpty());

  // The first cluster goes on answering, but the address no longer means it.
  Eventually("came up", [&] {
    return second.Text({"CLUSTER", "INFO"}).starts_with("cluster_state:ok");
  });
  second.Call({"SET", key, "value"});
  balancer.PointAt(second);
  EXPECT_OK(Sweep());
  EXPECT_THAT(second.Keys(), testing::IsEmpty());
  AwaitStored(0);
  EXPECT_THAT(second.Keys(), testing::SizeIs(1));
}

// The first two primaries have equally many slots, so only their ids tell them apart.
TEST_F(BalancerTest, ASweepFailsIfTwoAddressesLeadToOnePrimary) {
  RedisServers nodes;
  const Forwarder astray(nodes[1]);
  nodes[0].Call({"CONFIG", "SET", "cluster-announce-port", astray.port()});
  for (size_t i = 0; i < 3; ++i) {
    Eventually("announced", [&] {
      return std::ranges::count(nodes[i].Call({"CLUSTER", "SLOTS"}), astray.port()) == 1;
    });
  }
  ASSERT_OK(Open(nodes[2].address()));
  EXPECT_TRUE(Fails(Sweep(), StatusCode::kUnavailable, "was not reached"));
}

}  // namespace
}  // namespace reckv
