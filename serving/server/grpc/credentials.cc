#include "serving/server/grpc/credentials.h"

#include <grpc/grpc.h>
#include <grpc/grpc_security.h>

#include <string>
#include <utility>

namespace reckv::serving {
namespace {

// Only gRPC's C interface can ask for a certificate at each handshake. The C++ one would watch the
// files itself, and take a new certificate whose key has not arrived.
class RenewedCredentials final : public grpc::ServerCredentials {
 public:
  explicit RenewedCredentials(std::shared_ptr<const TlsFiles> tls) : tls_(std::move(tls)) {}

  void SetAuthMetadataProcessor(
      const std::shared_ptr<grpc::AuthMetadataProcessor>& /*processor*/) override {}

 private:
  int AddPortToServer(const std::string& address, grpc_server* server) override {
    grpc_server_credentials* const credentials = grpc_ssl_server_credentials_create_with_options(
        grpc_ssl_server_credentials_create_options_using_config_fetcher(
            GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE, Fetch, this));
    const int port = grpc_server_add_http2_port(server, address.c_str(), credentials);
    grpc_server_credentials_release(credentials);
    return port;
  }

  static grpc_ssl_certificate_config_reload_status Fetch(
      void* credentials, grpc_ssl_server_certificate_config** config) {
    auto& self = *static_cast<RenewedCredentials*>(credentials);
    const std::shared_ptr<const KeyPair> pair = self.tls_->current();
    if (std::exchange(self.given_, pair) == pair)
      return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_UNCHANGED;
    const grpc_ssl_pem_key_cert_pair texts = {pair->key.c_str(), pair->chain.c_str()};
    // gRPC aborts without roots for clients' certificates, although it asks no client for one.
    *config = grpc_ssl_server_certificate_config_create(texts.cert_chain, &texts, 1);
    return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_NEW;
  }

  const std::shared_ptr<const TlsFiles> tls_;
  std::shared_ptr<const KeyPair> given_;
};

}  // namespace

std::shared_ptr<grpc::ServerCredentials> GrpcCredentials(std::shared_ptr<const TlsFiles> tls) {
  if (tls == nullptr) return grpc::InsecureServerCredentials();
  return std::make_shared<RenewedCredentials>(std::move(tls));
}

}  // namespace reckv::serving
