#include "storage/redis/tls.h"

#include <arpa/inet.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <utility>

#include "base/quote.h"
#include "base/status.h"

namespace reckv {
namespace {

constexpr size_t kRecordTextBytes = SSL3_RT_MAX_PLAIN_LENGTH;
// Several records to a system call.
constexpr size_t kReadAheadBytes = 4 * kRecordTextBytes + 1024;

// The first error is the cause, and the later ones are its callers'.
std::string TakeSslError() {
  const auto error = ERR_get_error();
  ERR_clear_error();
  if (ERR_SYSTEM_ERROR(error)) return ErrnoText(ERR_GET_REASON(error));
  const char* const reason = ERR_reason_error_string(error);
  return reason != nullptr ? reason : "an unknown error";
}

bool IsAddress(const std::string& host) {
  in_addr address{};
  return host.find(':') != std::string::npos || inet_pton(AF_INET, host.c_str(), &address) == 1;
}

bool IsFor(X509* certificate, const std::string& host) {
  if (IsAddress(host)) return X509_check_ip_asc(certificate, host.c_str(), 0) == 1;
  return X509_check_host(certificate, host.data(), host.size(),
                         X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS, nullptr) == 1;
}

// An OpenSSL that came in a wheel looks where the system that built it kept its authorities.
void TrustTheSystem(SSL_CTX* context) {
  SSL_CTX_set_default_verify_paths(context);
  if (std::getenv("SSL_CERT_FILE") != nullptr || access(X509_get_default_cert_dir(), R_OK) == 0) {
    return;
  }
  for (const char* const bundle :
       {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"}) {
    if (SSL_CTX_load_verify_file(context, bundle) == 1) break;
  }
  ERR_clear_error();
}

Status Unusable(const char* setting, const std::string& path, const char* wanted) {
  return InvalidArgument(
      "remote_url's %s is %s, which cannot be used (%s); name a PEM file with %s", setting,
      Quote(path), TakeSslError(), wanted);
}

Status LoadFiles(const TlsFiles& files, SSL_CTX* context) {
  if (files.authorities.empty()) {
    TrustTheSystem(context);
  } else if (SSL_CTX_load_verify_file(context, files.authorities.c_str()) != 1) {
    return Unusable("ssl_ca_certs", files.authorities, "the authority's certificate");
  }
  if (files.certificate.empty()) return {};
  if (SSL_CTX_use_certificate_chain_file(context, files.certificate.c_str()) != 1) {
    return Unusable("ssl_certfile", files.certificate, "this client's certificate");
  }
  // Otherwise OpenSSL would ask for a passphrase at the terminal.
  SSL_CTX_set_default_passwd_cb(context, [](char*, int, int, void*) { return -1; });
  const std::string& key = files.key.empty() ? files.certificate : files.key;
  if (SSL_CTX_use_PrivateKey_file(context, key.c_str(), SSL_FILETYPE_PEM) != 1 ||
      SSL_CTX_check_private_key(context) != 1) {
    return Unusable("ssl_keyfile", key, "the certificate's key, not encrypted");
  }
  return {};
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
  ERR_clear_error();
  TlsClient client;
  client.context_ = {SSL_CTX_new(TLS_client_method()), SSL_CTX_free};
  SSL_CTX* const context = client.context_.get();
  if (context == nullptr) return Unavailable("cannot start OpenSSL: %s", TakeSslError());
  SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER, nullptr);
  // Replies state their own lengths, so a close without notice cannot cut one short unseen.
  SSL_CTX_set_options(context, SSL_OP_NO_RENEGOTIATION | SSL_OP_IGNORE_UNEXPECTED_EOF);
  SSL_CTX_set_read_ahead(context, 1);
  SSL_CTX_set_default_read_buffer_len(context, kReadAheadBytes);
  RECKV_RETURN_IF_ERROR(LoadFiles(files, context));
  for (const Endpoint& seed : seeds) client.seed_hosts_.push_back(seed.host);
  return client;
}

Result<std::unique_ptr<ByteStream>> TlsClient::Connect(int socket, const std::string& host) const {
  std::vector<std::string> hosts = seed_hosts_;
  hosts.insert(hosts.begin(), host);
  // A proxy in front of many stores picks one by this name.
  const auto name = std::ranges::find_if_not(hosts, IsAddress);
  TlsStream::Session session(SSL_new(context_.get()), SSL_free);
  if (!session || SSL_set_fd(session.get(), socket) != 1 ||
      (name != hosts.end() && SSL_set_tlsext_host_name(session.get(), name->c_str()) != 1)) {
    return Unavailable("cannot start TLS: %s", TakeSslError());
  }
  SSL_set_connect_state(session.get());
  return {std::make_unique<TlsStream>(std::move(session), std::move(hosts))};
}

}  // namespace reckv
