#include "storage/redis/tls_settings.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <unistd.h>

#include <cstdlib>

#include "base/change_stamp.h"
#include "base/log.h"
#include "base/quote.h"
#include "base/status.h"

namespace reckv {
namespace {

// Several records to a system call.
constexpr size_t kReadAheadBytes = 4 * SSL3_RT_MAX_PLAIN_LENGTH + 1024;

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

Result<TlsClientSettings::Context> NewContext(const TlsFiles& files) {
  ERR_clear_error();
  TlsClientSettings::Context owner(SSL_CTX_new(TLS_client_method()), SSL_CTX_free);
  SSL_CTX* const context = owner.get();
  if (context == nullptr) return Unavailable("cannot start OpenSSL: %s", TakeSslError());
  SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER, nullptr);
  // Replies state their own lengths, so a close without notice cannot cut one short unseen.
  SSL_CTX_set_options(context, SSL_OP_NO_RENEGOTIATION | SSL_OP_IGNORE_UNEXPECTED_EOF);
  SSL_CTX_set_read_ahead(context, 1);
  SSL_CTX_set_default_read_buffer_len(context, kReadAheadBytes);
  RECKV_RETURN_IF_ERROR(LoadFiles(files, context));
  return owner;
}

}  // namespace

// The first error is the cause, and the later ones are its callers'.
std::string TakeSslError() {
  const auto error = ERR_get_error();
  ERR_clear_error();
  if (ERR_SYSTEM_ERROR(error)) return ErrnoText(ERR_GET_REASON(error));
  const char* const reason = ERR_reason_error_string(error);
  return reason != nullptr ? reason : "an unknown error";
}

Result<TlsClientSettings::Context> TlsClientSettings::Current() {
  MutexLock lock(mutex_);
  // The stamp is taken first, so that a change during the reading is seen the next time.
  std::string stamp =
      ChangeStamp(files_.authorities) + ChangeStamp(files_.certificate) + ChangeStamp(files_.key);
  if (context_ && stamp == stamp_) return context_;
  Result<Context> renewed = NewContext(files_);
  if (renewed.ok()) {
    if (context_) LogInfo("new connections to the remote store use the renewed TLS files");
    context_ = *std::move(renewed);
    stamp_ = std::move(stamp);
    warned_ = false;
  } else if (!context_) {
    return renewed;
  } else if (!std::exchange(warned_, true)) {
    LogWarning("the earlier TLS files stay in use: %s", renewed.status().message());
  }
  return context_;
}

}  // namespace reckv
