#include <grpc/support/log.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/version_info.h>

#include "absl/strings/escaping.h"
#include "base/log.h"
#include "base/status.h"
#include "serving/server/grpc/call.h"
#include "serving/server/grpc/credentials.h"
#include "serving/server/periodic_task.h"
#include "serving/server/transport.h"

namespace reckv::serving {
namespace {

constexpr int kMaxCallsOnAConnection = 1024;
// A client that is refused for its connection makes a new one after so long, which may find room.
constexpr auto kSpareLifetime = std::chrono::seconds(1);
constexpr size_t kSpareBufferBytes = 32 * kMiB;
// A client that watches the health learns of a change within so long.
constexpr auto kWatchInterval = std::chrono::milliseconds(100);

// gRPC's own lines would have no stamp, could block on stderr, and quote a client's bytes as they
// are. Later releases of it write to Abseil's log, and lack this hook.
void AdoptGrpcLog() {
#if GRPC_CPP_VERSION_MAJOR == 1 && GRPC_CPP_VERSION_MINOR < 65
  gpr_set_log_function([](gpr_log_func_args* line) {
    constexpr size_t kMaxBytes = 400;
    try {
      Log(line->severity == GPR_LOG_SEVERITY_ERROR ? LogLevel::kWarning : LogLevel::kInfo,
          "gRPC: " + absl::CHexEscape(absl::string_view(line->message).substr(0, kMaxBytes)));
    } catch (const std::bad_alloc&) {  // Without memory, nothing can be logged.
    }
  });
#endif
}

// A gRPC server for the regular connections of a port, or for its spare ones.
class Endpoint {
 public:
  Endpoint(Service& service, const TransportSettings& settings, bool spare)
      : calls_(service, settings.client_timeout, spare) {
    const auto ms = [](Duration time) { return static_cast<int>(1000 * ToSeconds(time)); };
    grpc::ServerBuilder builder;
    builder.RegisterCallbackGenericService(&calls_);
    builder.SetMaxReceiveMessageSize(static_cast<int>(service.max_body_bytes()));
    builder.SetResourceQuota(
        grpc::ResourceQuota().Resize(spare ? kSpareBufferBytes : settings.grpc_buffer_bytes));
    builder.AddChannelArgument(GRPC_ARG_ENABLE_PER_MESSAGE_DECOMPRESSION, 0);
    builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, kMaxCallsOnAConnection);
    builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, ms(settings.client_timeout));
    builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, ms(kIdleTimeout));
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, ms(kIdleTimeout));
    // By default gRPC cuts off a client whose keepalives are less than five minutes apart, or two
    // hours without an open call. Zero allows any interval.
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
    builder.AddChannelArgument(GRPC_ARG_MAX_METADATA_SIZE, static_cast<int>(kMaxHeaderBytes));
    if (spare) builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_AGE_MS, ms(kSpareLifetime));
    // Its own listener could not limit the connections.
    acceptor_ = builder.experimental().AddExternalConnectionAcceptor(
        grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
        GrpcCredentials(settings.tls));
    server_ = builder.BuildAndStart();
  }

  ~Endpoint() {
    if (!server_) return;
    calls_.watches().Close();
    calls_.EndOverdueReads(Time::max(), Fault::kUnavailable,
                           "the server is shutting down; try another one");
    calls_.AwaitWrites();
    // It would wait out its deadline for clients that keep an idle connection open.
    server_->Shutdown(std::chrono::system_clock::now() + std::chrono::seconds(1));
  }

  bool started() const { return server_ != nullptr; }
  HealthWatches& watches() { return calls_.watches(); }

  void Adopt(int socket) {
    grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters connection;
    connection.fd = socket;
    acceptor_->HandleNewConnection(&connection);
  }

  void EndOverdueCalls() {
    const Time now = std::chrono::steady_clock::now();
    calls_.CancelOverdueWrites(now);
    calls_.EndOverdueReads(now, Fault::kTimedOut,
                           "the message came too slowly (--client-timeout-ms); send it at once");
  }

 private:
  GrpcCalls calls_;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> acceptor_;
  std::unique_ptr<grpc::Server> server_;
};

class GrpcServer final : public Transport {
 public:
  GrpcServer(Service& service, const TransportSettings& settings)
      : regular_(service, settings, /*spare=*/false),
        spare_(service, settings, /*spare=*/true),
        sweeper_(settings.client_timeout / 4,
                 [this] {
                   regular_.EndOverdueCalls();
                   spare_.EndOverdueCalls();
                 }),
        watcher_(kWatchInterval, [this] { regular_.watches().SendChanges(); }) {}

  bool started() const { return regular_.started() && spare_.started(); }
  void Adopt(int socket, bool spare) override { (spare ? spare_ : regular_).Adopt(socket); }

 private:
  Endpoint regular_;
  Endpoint spare_;
  PeriodicTask sweeper_;
  PeriodicTask watcher_;
};

}  // namespace

Result<std::unique_ptr<Transport>> StartGrpc(Service& service, const TransportSettings& settings) {
  auto server = std::make_unique<GrpcServer>(service, settings);
  if (!server->started()) return Unavailable("gRPC did not start; see its own lines above");
  AdoptGrpcLog();  // Not before, since the log holds its lines back from a start that fails.
  return std::unique_ptr<Transport>(std::move(server));
}

}  // namespace reckv::serving
