#include "storage/redis/tls.h"

#include <arpa/inet.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <functional>
#include <utility>

#include "base/status.h"

namespace reckv {
namespace {

constexpr size_t kRecordTextBytes = SSL3_RT_MAX_PLAIN_LENGTH;

bool IsAddress(const std::string& host) {
  in_addr address{};
  return host.find(':') != std::string::npos || inet_pton(AF_INET, host.c_str(), &address) == 1;
}

// A final dot tells the resolver that a name is complete. Certificates and SNI leave it out.
std::string WithoutFinalDot(std::string host) {
  if (host.ends_with('.')) host.pop_back();
  return host;
}

bool IsFor(X509* certificate, const std::string& host) {
  if (IsAddress(host)) return X509_check_ip_asc(certificate, host.c_str(), 0) == 1;
  return X509_check_host(certificate, host.data(), host.size(),
                         X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS, nullptr) == 1;
}

class TlsStream final : public ByteStream {
 public:
  using Session = std::unique_ptr<SSL, decltype(&SSL_free)>;

  TlsStream(Session session, std::vector<std::string> hosts)
      : session_(std::move(session)), hosts_(std::move(hosts)) {}

  // Short pieces share a record. OpenSSL must be offered a record again until it has taken it.
  Result<size_t> Write(std::span<const iovec> pieces) override {
    size_t sent = 0;
    while (Ready()) {
      if (record_bytes_ == 0) Gather(pieces, sent);
      size_t taken = 0;
      if (record_bytes_ == 0 ||
          !Succeeded(SSL_write_ex(session_.get(), record_.data(), record_bytes_, &taken))) {
        break;
      }
      sent += std::exchange(record_bytes_, 0);
    }
    return Moved(sent);
  }

  Result<size_t> Read(std::span<const iovec> pieces) override {
    size_t received = 0;
    for (const iovec& piece : pieces) {
      for (size_t filled = 0, got = 0; filled < piece.iov_len; filled += got, received += got) {
        holds_input_ = Ready() && Succeeded(SSL_read_ex(session_.get(),
                                                        static_cast<char*>(piece.iov_base) + filled,
                                                        piece.iov_len - filled, &got));
        if (!holds_input_) return Moved(received);
      }
    }
    return received;
  }

  bool holds_input() const override { return holds_input_ || !failure_.ok(); }
  bool awaits_peer() const override { return !trusted_ && SSL_want_read(session_.get()); }

 private:
  // A failure waits for the next call if this one moved something.
  Result<size_t> Moved(size_t bytes) const {
    if (bytes == 0 && !failure_.ok()) return failure_;
    return bytes;
  }

  void Gather(std::span<const iovec> pieces, size_t skip) {
    for (const iovec& piece : pieces) {
      const size_t skipped = std::min(skip, piece.iov_len);
      skip -= skipped;
      const size_t bytes = std::min(piece.iov_len - skipped, record_.size() - record_bytes_);
      std::memcpy(record_.data() + record_bytes_, static_cast<char*>(piece.iov_base) + skipped,
                  bytes);
      record_bytes_ += bytes;
    }
  }

  // Takes the handshake as far as it goes.
  bool Ready() {
    ERR_clear_error();
    if (!failure_.ok()) return false;
    if (trusted_ || !Succeeded(SSL_do_handshake(session_.get()))) return trusted_;
    X509* const certificate = SSL_get0_peer_certificate(session_.get());
    trusted_ =
        certificate != nullptr && std::ranges::any_of(hosts_, std::bind_front(IsFor, certificate));
    if (!trusted_) {
      failure_ = InvalidArgument(
          "its certificate is not for %s; in remote_url, use a name that the certificate has",
          hosts_.front());
    }
    return trusted_;
  }

  // False also when the call would have to wait.
  bool Succeeded(int result) {
    const int system_error = errno;
    const int error = SSL_get_error(session_.get(), result);
    if (error == SSL_ERROR_SSL) {
      failure_ = Explain();
    } else if (error == SSL_ERROR_SYSCALL && system_error != ECONNRESET) {
      failure_ = Unavailable("%s", ErrnoText(system_error));
    } else if (error == SSL_ERROR_SYSCALL || error == SSL_ERROR_ZERO_RETURN) {
      failure_ = ClosedByPeer();
    }
    return error == SSL_ERROR_NONE;
  }

  Status Explain() const {
    if (const auto verdict = SSL_get_verify_result(session_.get()); verdict != X509_V_OK) {
      const bool dated =
          verdict == X509_V_ERR_CERT_HAS_EXPIRED || verdict == X509_V_ERR_CERT_NOT_YET_VALID;
      return InvalidArgument("its certificate is not trusted (%s); %s",
                             X509_verify_cert_error_string(verdict),
                             dated ? "renew it, or correct this machine's clock"
                                   : "name its authority in remote_url, with ?ssl_ca_certs=FILE");
    }
    switch (ERR_GET_REASON(ERR_peek_error())) {
      case SSL_R_WRONG_VERSION_NUMBER:
        if (trusted_) break;
        return InvalidArgument("it does not speak TLS; start remote_url with redis://");
      case SSL_R_TLSV13_ALERT_CERTIFICATE_REQUIRED:
      case SSL_R_SSLV3_ALERT_HANDSHAKE_FAILURE:
      case SSL_R_SSLV3_ALERT_BAD_CERTIFICATE:
      case SSL_R_SSLV3_ALERT_CERTIFICATE_EXPIRED:
      case SSL_R_TLSV1_ALERT_UNKNOWN_CA:
        return InvalidArgument(
            "it refused this client (%s); give ssl_certfile and ssl_keyfile in remote_url, with a "
            "certificate that the server trusts",
            TakeSslError());
      default:
        break;
    }
    return Unavailable("TLS failed: %s", TakeSslError());
  }

  const Session session_;
  const std::vector<std::string> hosts_;  // The certificate must be for one of them.
  bool trusted_ = false;
  bool holds_input_ = false;
  Status failure_;
  std::array<char, kRecordTextBytes> record_{};
  size_t record_bytes_ = 0;
};

}  // namespace

Result<TlsClient> TlsClient::Create(const TlsFiles& files, const std::vector<Endpoint>& seeds) {
  TlsClient client;
  client.settings_ = std::make_unique<TlsClientSettings>(files);
  RECKV_RETURN_IF_ERROR(client.settings_->Current().status());
  for (const Endpoint& seed : seeds) client.seed_hosts_.push_back(WithoutFinalDot(seed.host));
  return client;
}

Result<std::unique_ptr<ByteStream>> TlsClient::Connect(int socket, const std::string& host) const {
  std::vector<std::string> hosts = seed_hosts_;
  hosts.insert(hosts.begin(), WithoutFinalDot(host));
  // A proxy in front of many stores picks one by this name.
  const auto name = std::ranges::find_if_not(hosts, IsAddress);
  RECKV_ASSIGN_OR_RETURN(const TlsClientSettings::Context context, settings_->Current());
  TlsStream::Session session(SSL_new(context.get()), SSL_free);
  if (!session || SSL_set_fd(session.get(), socket) != 1 ||
      (name != hosts.end() && SSL_set_tlsext_host_name(session.get(), name->c_str()) != 1)) {
    return Unavailable("cannot start TLS: %s", TakeSslError());
  }
  SSL_set_connect_state(session.get());
  return {std::make_unique<TlsStream>(std::move(session), std::move(hosts))};
}

}  // namespace reckv
