// The client uses only a primary, and a sweep succeeds only on one.
#include <csignal>

#include "tests/remote/forwarder.h"
#include "tests/remote/redis_store_test.h"

namespace reckv {
namespace {

using testing::IsEmpty;
using testing::SizeIs;

class FailoverTest : public RedisStoreTest {
 protected:
  // It keeps its keys, since its new primary never answers.
  void Demote(const RedisServer& server) { server.Call({"REPLICAOF", "127.0.0.1", dead_.text()}); }
  static void Copy(const RedisServer& from, const RedisServer& to) {
    for (const std::string& key : from.Keys()) to.Call({"SET", key, from.Text({"GET", key})});
  }

 private:
  ReservedPort dead_;
};

TEST_F(FailoverTest, WritesFollowTheNameToTheNewPrimary) {
  const RedisServer first;
  const RedisServer second;
  Forwarder name(first);
  ASSERT_OK(Open(name.address()));
  AwaitStored(1);
  second.Call({"REPLICAOF", "127.0.0.1", first.port()});
  Eventually("replicated", [&] { return second.Keys().size() == 1; });

  second.Call({"REPLICAOF", "NO", "ONE"});
  first.Call({"REPLICAOF", "127.0.0.1", second.port()});
  name.PointAt(second);
  AwaitStored(2);
  EXPECT_THAT(second.Keys(), SizeIs(2));
  EXPECT_LE(first.Info("errorstat_READONLY:count="), 1);
  EXPECT_EQ(store->outages(), 1);
}

TEST_F(FailoverTest, MasterdownEndsTheConnectionsAtOnce) {
  const RedisServer first(RedisServer::Mode::kStandalone, "replica-serve-stale-data no\n");
  const RedisServer second;
  Forwarder name(first);
  ASSERT_OK(Open(name.address()));
  Demote(first);
  name.PointAt(second);
  Eventually("read again", [&] { return Do(Op::kRead) == RemoteOutcome::kAbsent; });
  EXPECT_LE(first.Info("errorstat_MASTERDOWN:count="), 1);
}

TEST_F(FailoverTest, AClientThatOnlyReadsLeavesADemotedPrimary) {
  const RedisServer first;
  const RedisServer second;
  Forwarder name(first);
  ASSERT_OK(Open(Restrict(first) + name.address()));
  Restrict(second);
  AwaitStored(0);
  Demote(first);
  name.PointAt(second);
  Eventually("read from the other", [&] { return Do(Op::kRead) == RemoteOutcome::kAbsent; });
}

TEST_F(FailoverTest, ASweepReachesTheNewPrimaryEvenIfTheOldOneWasNeverTold) {
  const RedisServer first;
  const RedisServer second;
  Forwarder name(first);
  ASSERT_OK(Open(name.address()));
  AwaitStored(0);
  Copy(first, second);
  name.PointAt(second);
  EXPECT_OK(Sweep());
  EXPECT_THAT(second.Keys(), IsEmpty());
  EXPECT_EQ(Do(Op::kRead), RemoteOutcome::kAbsent);
}

TEST_F(FailoverTest, ASweepSucceedsOnlyOnceTheReplicasHaveErasedToo) {
  const RedisServer primary;
  const RedisServer replica;
  ASSERT_OK(Open(primary.address()));
  AwaitStored(0);
  replica.Call({"REPLICAOF", "127.0.0.1", primary.port()});
  Eventually("replicated", [&] { return replica.Keys().size() == 1; });
  replica.Signal(SIGSTOP);
  EXPECT_TRUE(Fails(Sweep(), StatusCode::kUnavailable, "has not confirmed"));
  replica.Signal(SIGCONT);
  Eventually("swept", [&] { return Sweep().ok(); });
  EXPECT_THAT(replica.Keys(), IsEmpty());
}

TEST_F(FailoverTest, ASweepFailsOnAReplicaWithNothingToErase) {
  const RedisServer server;
  ASSERT_OK(Open(server.address()));
  Demote(server);
  EXPECT_TRUE(Fails(Sweep(), StatusCode::kUnavailable, "is a replica"));
}

TEST_F(FailoverTest, ASweepFailsIfItsServerBecomesAWritableReplica) {
  // With every source of the role, with HELLO alone, and with INFO alone.
  for (const auto& [acl, settings] :
       {std::pair("+info", ""), {"-info", ""}, {"+info", "rename-command HELLO \"\"\n"}}) {
    const RedisServer server(RedisServer::Mode::kStandalone,
                             std::string("replica-read-only no\n") + settings);
    ASSERT_OK(Open(Restrict(server, {acl, "+cluster"}) + server.address()));
    AwaitStored(0);
    EXPECT_OK(Sweep());
    AwaitStored(0);
    EXPECT_TRUE(Fails(Sweep([&] { Demote(server); }), StatusCode::kUnavailable, "is a replica"))
        << acl << settings;
  }
}

TEST_F(FailoverTest, ASweepStartsOverIfItsServerWasAReplicaForAMoment) {
  const RedisServer server;
  ASSERT_OK(Open(server.address()));
  AwaitStored(0);
  EXPECT_OK(Sweep([&] {
    Demote(server);
    server.Call({"REPLICAOF", "NO", "ONE"});
    server.Call({"SET", server.Keys().at(0) + "0", "came with the other's data"});
  }));
  EXPECT_THAT(server.Keys(), IsEmpty());
}

TEST_F(FailoverTest, ASweepErasesButFailsIfTheServerWillNotTellItsRole) {
  const RedisServer server(RedisServer::Mode::kStandalone, "rename-command HELLO \"\"\n");
  ASSERT_OK(Open(Restrict(server, {"+cluster"}) + server.address()));
  AwaitStored(0);
  EXPECT_TRUE(Fails(Sweep(), StatusCode::kUnavailable, "let it answer HELLO or INFO"));
  EXPECT_THAT(server.Keys(), IsEmpty());
}

TEST_F(FailoverTest, ASweepNeverTakesItsCursorToAnotherServer) {
  const RedisServer first;
  const RedisServer second;
  Forwarder name(first);
  // Without INFO, nothing tells the two servers apart.
  Restrict(second, {"+cluster"});
  ASSERT_OK(Open(Restrict(first, {"+cluster"}) + name.address()));
  AwaitStored(0);
  const std::string key = first.Keys().at(0);
  RedisServer::Words fill = {"MSET"};
  for (int i = 0; i < 2000; ++i) fill.insert(fill.end(), {key + std::to_string(i), "value"});
  first.Call(fill);
  second.Call(fill);
  EXPECT_OK(Sweep([&] {
    name.PointAt(second);
    name.Cut();
  }));
  EXPECT_THAT(second.Keys(), IsEmpty());
}

TEST_F(FailoverTest, AReplicasAddressIsReportedOnceAndUsedAfterItsPromotion) {
  const RedisServer server;
  Demote(server);
  const auto start = std::chrono::steady_clock::now();
  ASSERT_OK(Open(server.address()));
  EXPECT_EQ(store->nodes_down(), 1);
  // Each attempt opens one connection, and rests for at least half a second.
  Eventually("tried again", [&] { return server.Info("cmdstat_ping:calls=") > 1; });
  EXPECT_GE(std::chrono::steady_clock::now() - start, std::chrono::milliseconds(500));
  EXPECT_TRUE(Fails(Sweep(), StatusCode::kUnavailable, "point remote_url at the primary"));
  EXPECT_EQ(TimesLogged("it is a replica"), 1);
  EXPECT_EQ(store->outages(), 0);

  server.Call({"REPLICAOF", "NO", "ONE"});
  EXPECT_OK(Sweep());
  EXPECT_EQ(Do(Op::kWrite), RemoteOutcome::kDone);
}

TEST_F(FailoverTest, ASentinelsAddressIsRefusedByName) {
  const RedisServer sentinel(RedisServer::Mode::kSentinel);
  for (const std::string credentials : {"", ":the-primary's-password@"}) {
    EXPECT_TRUE(Fails(Open(credentials + sentinel.address()), kInvalid,
                      "is a Sentinel, which holds no data; point remote_url at"));
  }
}

TEST_F(FailoverTest, OpensASingleServerWhoseAclForbidsCluster) {
  const RedisServer server;
  ASSERT_OK(Open(Restrict(server) + server.address()));
  EXPECT_EQ(Do(Op::kWrite), RemoteOutcome::kDone);
  EXPECT_OK(Sweep());
  EXPECT_THAT(server.Keys(), IsEmpty());
}

TEST_F(FailoverTest, AClusterNodeThatHidesItsSlotsIsNotSweptAsASingleServer) {
  const RedisServer forbidding(RedisServer::Mode::kCluster);
  EXPECT_TRUE(
      Fails(Open(Restrict(forbidding) + forbidding.address()), kInvalid, "is in cluster mode"));
  const RedisServer renaming(RedisServer::Mode::kCluster, "rename-command CLUSTER \"\"\n");
  EXPECT_TRUE(Fails(Open(renaming.address()), kInvalid, "is in cluster mode"));

  const RedisServer mute(RedisServer::Mode::kCluster, "rename-command HELLO \"\"\n");
  ASSERT_OK(Open(Restrict(mute) + mute.address()));
  EXPECT_TRUE(Fails(Sweep(), StatusCode::kUnavailable, "HELLO or INFO"));

  const RedisServer single;
  Forwarder name(single);
  ASSERT_OK(Open(Restrict(single) + name.address()));
  name.PointAt(forbidding);
  EXPECT_TRUE(Fails(Sweep(), StatusCode::kUnavailable, "allow CLUSTER SLOTS"));
}

// A cluster takes seconds to form, so this is two stories.
TEST_F(FailoverTest, AClusterIsSweptOnlyOnPrimariesThatAgree) {
  RedisServers nodes(/*with_replica=*/true);
  ASSERT_OK(Open(nodes[3].address()));
  for (uint64_t key = 0; nodes[0].Keys().empty(); ++key) AwaitStored(key);
  Eventually("replicated", [&] { return nodes[3].Keys().size() == 1; });

  // It dooms nothing, so no command of the sweep is redirected.
  std::once_flag once;
  const std::string id = nodes[3].Text({"CLUSTER", "MYID"});
  const Status swept = store->EraseIf(1, [&](std::span<const std::byte>) {
    std::call_once(once, [&] {
      nodes[3].Call({"CLUSTER", "FAILOVER", "TAKEOVER"});
      Eventually("demoted", [&] { return nodes[0].Text({"ROLE"}) == "slave"; });
    });
    return false;
  });
  EXPECT_TRUE(!swept.ok() || nodes[3].Info("cmdstat_scan:calls=") > 0);
  Eventually("swept", [&] { return Sweep().ok(); });
  EXPECT_THAT(nodes[3].Keys(), IsEmpty());

  // One master believes that another's slot has gone to a third, which has the highest epoch.
  nodes[2].Call({"CLUSTER", "SETSLOT", "6000", "NODE", id});
  EXPECT_TRUE(Fails(Sweep(), StatusCode::kUnavailable, "disagree"));
}

}  // namespace
}  // namespace reckv
