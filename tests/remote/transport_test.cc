// TLS and Unix sockets, against real servers.
#include <sys/socket.h>
#include <unistd.h>

#include <cstdlib>
#include <random>

#include "absl/strings/str_format.h"
#include "storage/redis/redis_connection.h"
#include "tests/remote/forwarder.h"
#include "tests/remote/redis_store_test.h"

namespace reckv {
namespace {

// An authority, and the certificates that it has signed. NAME.pem holds a key too.
class Authority {
 public:
  Authority() { Issue("authority", ""); }

  std::string PathOf(const std::string& name) const { return folder_.path() / (name + ".pem"); }

  // `subjects` are as in "DNS:localhost".
  std::string Sign(const std::string& name, const std::string& subjects) const {
    Issue(name,
          absl::StrFormat("-CA '%s' -addext subjectAltName=%s", PathOf("authority"), subjects));
    return PathOf(name);
  }

 private:
  void Issue(const std::string& name, const std::string& flags) const {
    const std::string command = absl::StrFormat(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=%s %s "
        "-keyout - >'%s' 2>/dev/null",
        name, flags, PathOf(name));
    if (std::system(command.c_str()) != 0) throw std::runtime_error("failed: " + command);
  }

  TempFolder folder_;
};

class TransportTest : public RedisStoreTest {
 protected:
  // The server's plain port stays open, for the test's own commands.
  std::string TlsSettings(const ReservedPort& on,
                          const std::string& subjects = "IP:127.0.0.1") const {
    return absl::StrFormat(
        "tls-port %1$s\ntls-cert-file %2$s\ntls-key-file %2$s\ntls-ca-cert-file "
        "%3$s\ntls-auth-clients no\n",
        on.text(), authority.Sign("server" + on.text(), subjects), authority.PathOf("authority"));
  }
  std::string Url(const std::string& host = "127.0.0.1") const {
    return "rediss://" + host + ":" + port.text() +
           "?ssl_ca_certs=" + authority.PathOf("authority");
  }

  // Enough at once to fill the socket's buffers both ways, in sizes that no record ends with.
  void ExpectValuesToSurvive() {
    std::mt19937 random(1);
    std::vector<std::vector<std::byte>> values;
    for (const size_t size : {1, 8191, 16384, 16385, 100, 9'000'001, 70'000, 3}) {
      for (std::byte& byte : values.emplace_back(size)) byte = static_cast<std::byte>(random());
    }
    const std::vector<std::vector<std::byte>> written = values;
    for (const Op op : {Op::kWrite, Op::kRead}) {
      std::vector<RemoteRequest> requests;
      for (std::vector<std::byte>& value : values) {
        if (op == Op::kRead) std::ranges::fill(value, std::byte{0});
        requests.push_back(
            {.op = op, .key = {2, value.size()}, .bytes = value, .tag = requests.size()});
      }
      store->Submit(requests);
      EXPECT_THAT(Await(values.size()), testing::Each(RemoteOutcome::kDone));
    }
    EXPECT_TRUE(values == written);
  }

  const Authority authority;
  const ReservedPort port;
};

TEST_F(TransportTest, TlsCarriesValuesAndOutlivesItsConnections) {
  RedisServer server(RedisServer::Mode::kStandalone, TlsSettings(port));
  server.RequirePassword("word");
  ASSERT_OK(OpenUrl(Url(":word@127.0.0.1")));
  ExpectValuesToSurvive();
  server.Call({"CLIENT", "KILL", "TYPE", "normal"});
  ExpectValuesToSurvive();
  EXPECT_OK(Sweep());
  EXPECT_THAT(server.Keys(), testing::IsEmpty());
  EXPECT_EQ(store->outages(), 0);

  server.Kill();
  EXPECT_EQ(Do(Op::kWrite), RemoteOutcome::kUnreachable);
}

TEST_F(TransportTest, AServerThatIsNotProvenGetsNoPassword) {
  const RedisServer server(RedisServer::Mode::kStandalone, TlsSettings(port, "DNS:localhost"));
  EXPECT_TRUE(Fails(OpenUrl("rediss://:word@localhost:" + port.text()),
                    StatusCode::kInvalidArgument, "not trusted"));
  EXPECT_TRUE(Fails(OpenUrl(Url(":word@127.0.0.1")), StatusCode::kInvalidArgument,
                    "certificate is not for 127.0.0.1"));
  EXPECT_THAT(server.Text({"INFO", "commandstats"}), Not(testing::HasSubstr("cmdstat_auth")));
  ASSERT_OK(OpenUrl(Url("localhost") + "&ssl_cert_reqs=required"));
  EXPECT_EQ(Do(Op::kWrite), RemoteOutcome::kDone);
}

TEST_F(TransportTest, AServerMayWantTheClientsCertificate) {
  const RedisServer server(RedisServer::Mode::kStandalone,
                           TlsSettings(port) + "tls-auth-clients yes\n");
  // The server's reset may overtake its reason, and then the store opens with its node down.
  const Status without = OpenUrl(Url());
  EXPECT_TRUE(without.ok() ? TimesLogged("ssl_certfile") > 0
                           : Fails(without, StatusCode::kInvalidArgument, "ssl_certfile"));
  const std::string client = authority.Sign("client", "DNS:client.invalid");
  EXPECT_TRUE(Fails(
      OpenUrl(Url() + "&ssl_certfile=" + client + "&ssl_keyfile=" + authority.PathOf("authority")),
      StatusCode::kInvalidArgument, "ssl_keyfile"));
  EXPECT_TRUE(Fails(OpenUrl(Url() + "&ssl_certfile=absent.pem"), StatusCode::kInvalidArgument,
                    "No such file"));
  ASSERT_OK(OpenUrl(Url() + "&ssl_certfile=" + client));
  EXPECT_EQ(Do(Op::kWrite), RemoteOutcome::kDone);
}

TEST_F(TransportTest, RenewedFilesAreUsedOnceTheyAreWhole) {
  const RedisServer server(RedisServer::Mode::kStandalone,
                           TlsSettings(port) + "tls-auth-clients yes\n");
  const TempFolder folder;
  const auto install = [&](const std::string& name, const std::string& from) {
    return folder.Write(name, ReadWholeFile(from)).string();
  };
  const std::string client = authority.Sign("client", "DNS:client.invalid");
  ASSERT_OK(OpenUrl(
      absl::StrFormat("rediss://127.0.0.1:%s?ssl_ca_certs=%s&ssl_certfile=%s&ssl_keyfile=%s",
                      port.text(), install("ca", authority.PathOf("authority")),
                      install("cert", client), install("key", client))));

  // Each sweep makes a new connection.
  const Authority next;
  const std::string renewed = next.Sign("client", "DNS:client.invalid");
  install("cert", renewed);
  EXPECT_OK(Sweep());
  EXPECT_OK(Sweep());
  EXPECT_EQ(TimesLogged("earlier TLS files stay in use: remote_url's ssl_keyfile"), 1);

  const std::string certificate = next.Sign("server", "IP:127.0.0.1");
  server.Call({"CONFIG", "SET", "tls-cert-file", certificate, "tls-key-file", certificate,
               "tls-ca-cert-file", next.PathOf("authority")});
  install("key", renewed);
  install("ca", next.PathOf("authority"));
  EXPECT_OK(Sweep());
  EXPECT_EQ(TimesLogged("use the renewed TLS files"), 1);
  EXPECT_EQ(store->outages(), 0);
}

// The name is never resolved, since only a name server would know one with a final dot.
TEST_F(TransportTest, TlsLeavesOutTheFinalDotOfAName) {
  const RedisServer server(RedisServer::Mode::kStandalone, TlsSettings(port, "DNS:cache.invalid"));
  const TlsFiles files = {.authorities = authority.PathOf("authority")};
  const TlsClient tls = Must(TlsClient::Create(files, {{.host = "cache.invalid."}}));
  RedisConnection connection;
  ASSERT_OK(connection.Open({"127.0.0.1", std::stoi(port.text())}, &tls,
                            [](const auto&, const auto&) {}));
  connection.Add({{"PING"}, nullptr});
  Eventually("answered", [&] {
    Must(connection.Send());
    Must(connection.Receive());
    return connection.idle();
  });

  std::array<int, 2> ends{};
  ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()), 0);
  Must(Must(tls.Connect(ends[0], "node.invalid."))->Write({}));
  std::string hello(4096, 0);
  EXPECT_GT(read(ends[1], hello.data(), hello.size()), 0);
  EXPECT_THAT(hello, testing::HasSubstr("node.invalid"));
  EXPECT_THAT(hello, Not(testing::HasSubstr("node.invalid.")));
  for (const int end : ends) close(end);
}

TEST_F(TransportTest, TheWrongSchemeGetsAHint) {
  timeout = std::chrono::milliseconds(1000);
  const RedisServer server(RedisServer::Mode::kStandalone, TlsSettings(port));
  ASSERT_OK(Open("127.0.0.1:" + port.text()));
  Eventually("hinted", [&] { return TimesLogged("which is rediss://") > 0; });
  // Whether the server answers a handshake depends on where its random bytes have a line's end.
  const Status plain = OpenUrl("valkeys://" + server.address());
  if (plain.ok()) {
    Eventually("hinted", [&] {
      return TimesLogged("takes TLS on this port") + TimesLogged("not speak TLS") > 0;
    });
  } else {
    EXPECT_THAT(plain.message(), testing::HasSubstr("does not speak TLS"));
  }
}

TEST_F(TransportTest, AClusterMayListByAddressANodeThatIsCertifiedByName) {
  const RedisServer server(
      RedisServer::Mode::kCluster,
      TlsSettings(port, "DNS:localhost") + "tls-cluster yes\ncluster-announce-ip 127.0.0.1\n");
  server.Call({"CLUSTER", "ADDSLOTSRANGE", "0", "16383"});
  const Forwarder balancer({port.text()});
  ASSERT_OK(OpenUrl("rediss://localhost:" + balancer.port() +
                    "?ssl_ca_certs=" + authority.PathOf("authority")));
  AwaitStored(0);
  EXPECT_OK(Sweep());
  EXPECT_THAT(server.Keys(), testing::IsEmpty());
}

TEST_F(TransportTest, AUnixSocketCarriesValues) {
  // The build tree's path may be too long for a socket, but this one is in the server's folder.
  RedisServer server(RedisServer::Mode::kStandalone, "unixsocket a@b.sock\n");
  const std::string path = absl::StrFormat("/proc/%d/cwd/", server.Info("process_id:"));
  ASSERT_OK(OpenUrl("unix://" + path + "a@b.sock"));
  ExpectValuesToSurvive();
  server.RequirePassword("word");
  ASSERT_OK(OpenUrl("unix://:word@" + path + "a%40b.sock?db=0"));
  EXPECT_OK(Sweep());
  EXPECT_THAT(server.Keys(), testing::IsEmpty());
  ASSERT_OK(OpenUrl("valkey://:word@" + server.address()));
  EXPECT_EQ(Do(Op::kWrite), RemoteOutcome::kDone);
}

}  // namespace
}  // namespace reckv
