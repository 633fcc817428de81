#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <sys/stat.h>
#include <unistd.h>

#include <map>
#include <thread>

#include "base/status.h"
#include "serving/server/grpc_call.h"
#include "serving/server/transport.h"

namespace reckv::serving {
namespace {

constexpr int kMaxCallsOnAConnection = 1024;
// All the messages that are being received may hold so many times the limit on one.
constexpr size_t kMessagesAtOnce = 32;

ino_t InodeOf(int socket) {
  struct stat facts {};
  return fstat(socket, &facts) == 0 ? facts.st_ino : 0;
}

class GrpcServer final : public Transport {
 public:
  GrpcServer(Service& service, TransportSettings settings)
      : service_(service),
        settings_(std::move(settings)),
        calls_(service, settings_.client_timeout) {}

  ~GrpcServer() override {
    stop_.set_value();
    if (!server_) return;
    sweeper_.join();
    calls_.EndOverdueReads(Time::max(),
                           {Fault::kUnavailable, "the server is shutting down; try another one"});
    // It would wait out its deadline for clients that keep an idle connection open.
    server_->Shutdown(std::chrono::system_clock::now() + std::chrono::seconds(1));
  }

  Status Start() {
    const auto ms = [](Duration time) { return static_cast<int>(1000 * ToSeconds(time)); };
    grpc::ServerBuilder builder;
    builder.RegisterCallbackGenericService(&calls_);
    builder.SetMaxReceiveMessageSize(static_cast<int>(settings_.max_body_bytes));
    builder.SetResourceQuota(
        grpc::ResourceQuota().Resize(kMessagesAtOnce * settings_.max_body_bytes));
    builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, kMaxCallsOnAConnection);
    builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, ms(settings_.client_timeout));
    builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, ms(kIdleTimeout));
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, ms(kIdleTimeout));
    grpc::SslServerCredentialsOptions tls;
    tls.pem_key_cert_pairs.push_back({settings_.private_key, settings_.certificate});
    // Its own listener could not limit the connections.
    acceptor_ = builder.experimental().AddExternalConnectionAcceptor(
        grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
        settings_.certificate.empty() ? grpc::InsecureServerCredentials()
                                      : grpc::SslServerCredentials(tls));
    server_ = builder.BuildAndStart();
    if (!server_) return Unavailable("gRPC did not start; see its own lines above");
    sweeper_ = std::thread([this, stopped = stop_.get_future()] {
      while (stopped.wait_for(settings_.client_timeout / 4) == std::future_status::timeout) {
        const Time now = std::chrono::steady_clock::now();
        calls_.CancelOverdueWrites(now);
        calls_.EndOverdueReads(
            now, {Fault::kTimedOut,
                  "the message came too slowly (--client-timeout-ms); send it at once"});
      }
    });
    return {};
  }

  void Adopt(int socket) override {
    // gRPC does not say when it closes one, but its descriptor then names another file or none.
    if (inodes_.size() >= settings_.max_connections)
      std::erase_if(inodes_, [](const auto& open) { return InodeOf(open.first) != open.second; });
    if (inodes_.size() >= settings_.max_connections) {
      service_.metrics().CountError("grpc", Fault::kUnavailable);
      close(socket);
      return;
    }
    inodes_[socket] = InodeOf(socket);
    grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters connection;
    connection.fd = socket;
    acceptor_->HandleNewConnection(&connection);
  }

 private:
  Service& service_;
  const TransportSettings settings_;
  GrpcCalls calls_;
  std::map<int, ino_t> inodes_;  // Of the sockets that may still be open.
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> acceptor_;
  std::unique_ptr<grpc::Server> server_;
  std::promise<void> stop_;
  std::thread sweeper_;
};

}  // namespace

Result<std::unique_ptr<Transport>> StartGrpc(Service& service, const TransportSettings& settings) {
  auto server = std::make_unique<GrpcServer>(service, settings);
  RECKV_RETURN_IF_ERROR(server->Start());
  return std::unique_ptr<Transport>(std::move(server));
}

}  // namespace reckv::serving
