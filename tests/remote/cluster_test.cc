// The remote tier on a cluster. One takes seconds to form, so each test is a longer story.
#include <csignal>
#include <set>

#include "tests/remote/remote_test.h"

namespace reckv {
namespace {

using ClusterTest = RemoteTest;

TEST_F(ClusterTest, FollowsSlotsAsTheyMove) {
  RedisServers nodes;
  options.remote_url = "redis://" + nodes[1].address();
  Share(history);
  EXPECT_EQ(Serve(history), (TokenCounts{.remote = 1024}));
  const auto redirections = [&](const std::string& kind) {
    int64_t count = 0;
    for (size_t i = 0; i < 3; ++i) count += nodes[i].Info("errorstat_" + kind + ":count=");
    return count;
  };
  EXPECT_EQ(redirections("MOVED"), 0);

  std::set<std::string> slots;
  for (const std::string& key : nodes[0].Keys()) {
    slots.insert(nodes[0].Text({"CLUSTER", "KEYSLOT", key}));
  }
  DropLocalCopies();
  ToyPass pass = Begin({history});
  for (const std::string& slot : slots) nodes.BeginMove(slot, 0, 2);
  ASSERT_OK(pass.Finish());
  EXPECT_EQ(pass.tokens(), (TokenCounts{.remote = 1024}));
  EXPECT_EQ(ServeCold(history), (TokenCounts{.remote = 1024}));
  EXPECT_GT(redirections("ASK"), 0);
  EXPECT_TRUE(Fails(cache().Forget(8), StatusCode::kUnavailable, "moving slots"));

  for (const std::string& slot : slots) nodes.EndMove(slot, 0, 2);
  EXPECT_EQ(ServeCold(history), (TokenCounts{.remote = 1024}));
  EXPECT_GT(redirections("MOVED"), 0);
  EXPECT_EQ(stats().remote_errors, 0);

  Share(HistoryOf(8, 256));
  ASSERT_OK(cache().Forget(7));
  EXPECT_EQ(nodes.CountKeys(), 8);
  Close();
}

TEST_F(ClusterTest, ALostNodeCostsOnlyItsBlocksUntilItOrItsReplicaAnswers) {
  RedisServers nodes(/*with_replica=*/true);
  options.remote_url = "redis://" + nodes[0].address() + "," + nodes[1].address();
  Share(history);
  const uint64_t lost = 32 * nodes[0].Keys().size();
  ASSERT_GT(lost, 0);
  const TokenCounts without_it = {.remote = 1024 - lost, .computed = lost};
  options.load_timeout_ms = 700;
  cache();

  nodes[0].Signal(SIGSTOP);
  EXPECT_GE(Serve(history).computed, lost);
  AwaitServersDown(1);
  EXPECT_EQ(ServeCold(history), without_it);
  EXPECT_LE(stats().load_timeouts, 1);
  nodes[0].Signal(SIGCONT);
  Eventually("hit again", [&] { return ServeCold(history).remote == 1024; });

  Eventually("replicated", [&] { return 32 * nodes[3].Keys().size() == lost; });
  DropLocalCopies();
  ToyPass pass = Begin({history});
  nodes[0].Kill();
  ASSERT_OK(pass.Finish());
  AwaitServersDown(1);
  EXPECT_EQ(ServeCold(history), without_it);
  EXPECT_TRUE(Fails(cache().Forget(8), StatusCode::kUnavailable, nodes[0].address()));

  nodes[3].Call({"CLUSTER", "FAILOVER", "TAKEOVER"});
  AwaitServersDown(0);
  Eventually("hit on the replica", [&] { return ServeCold(history).remote == 1024; });
  Eventually("forgot", [&] { return cache().Forget(7).ok(); });
  for (size_t i = 1; i < 4; ++i) EXPECT_THAT(nodes[i].Keys(), testing::IsEmpty());
  Close();
}

}  // namespace
}  // namespace reckv
