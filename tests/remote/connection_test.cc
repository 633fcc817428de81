// A connection that closes is not a server that failed.
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "storage/redis/redis_connection.h"
#include "tests/remote/forwarder.h"
#include "tests/remote/redis_store_test.h"

namespace reckv {
namespace {

using ConnectionTest = RedisStoreTest;
using testing::ElementsAre;

TEST_F(ConnectionTest, AServerThatClosesIdleClientsStaysInService) {
  const RedisServer server(RedisServer::Mode::kStandalone, "timeout 1\n");
  ASSERT_OK(Open(server.address()));
  AwaitStored(0);
  Eventually("reconnected", [&] { return server.Info("cmdstat_ping:calls=") >= 10; });
  EXPECT_EQ(Do(Op::kRead), RemoteOutcome::kDone);
  EXPECT_EQ(store->outages(), 0);
  EXPECT_EQ(TimesLogged("out of service"), 0);
}

TEST_F(ConnectionTest, KilledConnectionsLoseNothing) {
  RedisServer server;
  server.RequirePassword("word");
  ASSERT_OK(Open(":word@" + server.address()));
  for (uint64_t key = 0; key < 2; ++key) {
    server.Call({"CLIENT", "KILL", "TYPE", "normal"});
    EXPECT_EQ(Do(Op::kWrite, key), RemoteOutcome::kDone);
    EXPECT_EQ(Do(Op::kRead, key), RemoteOutcome::kDone);
  }
  EXPECT_OK(Sweep([&] { server.Call({"CLIENT", "KILL", "TYPE", "normal"}); }));
  EXPECT_THAT(server.Keys(), testing::IsEmpty());
  EXPECT_EQ(store->outages(), 0);
}

TEST_F(ConnectionTest, CommandsThatRaceWithACloseAreSentAgainInOrder) {
  const RedisServer server;
  Forwarder proxy(server);
  ASSERT_OK(Open(proxy.address()));
  for (uint64_t key = 0; key < 5; ++key) {
    proxy.CutAtWrites(2);
    Submit({Op::kRead, Op::kWrite, Op::kRead, Op::kErase, Op::kRead, Op::kWrite}, key);
    using enum RemoteOutcome;
    EXPECT_THAT(Await(6), ElementsAre(kAbsent, kDone, kDone, kDone, kAbsent, kDone));
  }
  EXPECT_THAT(server.Keys(), testing::SizeIs(5));
  EXPECT_EQ(store->outages(), 0);
}

TEST_F(ConnectionTest, ACommandThatAlwaysClosesItsConnectionIsGivenUp) {
  const RedisServer server;
  Forwarder proxy(server);
  ASSERT_OK(Open(proxy.address()));
  proxy.CutAtWrites(5);
  EXPECT_EQ(Do(Op::kWrite), RemoteOutcome::kUnreachable);
  EXPECT_EQ(store->outages(), 1);
}

TEST_F(ConnectionTest, AServerReplacedWithoutAGapIsAnOutage) {
  for (const std::string acl : {"+info", "-info"}) {
    const RedisServer before;
    const RedisServer after;
    Forwarder proxy(before);
    Restrict(after, {acl, "+cluster"});
    ASSERT_OK(Open(Restrict(before, {acl, "+cluster"}) + proxy.address()));
    AwaitStored(0);
    proxy.PointAt(after);
    proxy.Cut();
    Eventually("read again", [&] { return Do(Op::kRead) == RemoteOutcome::kAbsent; });
    EXPECT_GT(store->outages(), 0) << acl;
  }
}

TEST_F(ConnectionTest, ShortCommandsAreNotHeldBack) {
  const RedisServer server;
  RedisConnection connection;
  ASSERT_OK(connection.Open({"127.0.0.1", std::stoi(server.port())}, nullptr, nullptr));
  int no_delay = 0;
  socklen_t size = sizeof(no_delay);
  ASSERT_EQ(getsockopt(connection.fd(), IPPROTO_TCP, TCP_NODELAY, &no_delay, &size), 0);
  EXPECT_NE(no_delay, 0);
}

// As on a paused machine, the answer arrives only just after the client has woken.
TEST_F(ConnectionTest, APauseOfThisProcessIsNotTheServersSilence) {
  using std::chrono::milliseconds;
  timeout = milliseconds(1500);
  const RedisServer server;
  const pid_t client = fork();
  ASSERT_GE(client, 0);
  if (client == 0) {
    if (!Open(server.address()).ok()) _exit(2);
    server.Signal(SIGSTOP);
    Submit({Op::kRead}, 0);
    std::this_thread::sleep_for(milliseconds(50));
    raise(SIGSTOP);
    _exit(Await(1).front() == RemoteOutcome::kAbsent && store->outages() == 0 ? 0 : 1);
  }
  int status = 0;
  ASSERT_EQ(waitpid(client, &status, WUNTRACED), client);
  ASSERT_TRUE(WIFSTOPPED(status));
  std::this_thread::sleep_for(timeout);
  kill(client, SIGCONT);
  std::this_thread::sleep_for(milliseconds(50));
  server.Signal(SIGCONT);
  ASSERT_EQ(waitpid(client, &status, 0), client);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace reckv
