#include "serving/server/tls_files.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>

#include <filesystem>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "base/log.h"
#include "base/status.h"
#include "base/text_file.h"
#include "base/units.h"

namespace reckv::serving {
namespace {

constexpr auto kTlsPollInterval = std::chrono::milliseconds(500);

template <typename Object>
using SslOwned = std::unique_ptr<Object, void (*)(Object*)>;

SslOwned<BIO> PemReader(const std::string& text) {
  return {BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free_all};
}

// An encrypted key must fail, and not ask at the terminal.
int NoPassword(char* /*into*/, int /*bytes*/, int /*writing*/, void* /*data*/) { return 0; }

bool UseChain(const std::string& text, SSL_CTX* context) {
  const SslOwned<BIO> pem = PemReader(text);
  const auto next = [&] {
    return SslOwned<X509>(PEM_read_bio_X509_AUX(pem.get(), nullptr, NoPassword, nullptr),
                          X509_free);
  };
  const SslOwned<X509> leaf = next();
  if (!leaf || SSL_CTX_use_certificate(context, leaf.get()) != 1) return false;
  while (const SslOwned<X509> issuer = next()) {
    if (SSL_CTX_add1_chain_cert(context, issuer.get()) != 1) return false;
  }
  // Any other reason means that a certificate is damaged or cut short.
  return ERR_GET_REASON(ERR_peek_last_error()) == PEM_R_NO_START_LINE;
}

bool UseKey(const std::string& text, SSL_CTX* context) {
  const SslOwned<EVP_PKEY> key(
      PEM_read_bio_PrivateKey(PemReader(text).get(), nullptr, NoPassword, nullptr), EVP_PKEY_free);
  return key && SSL_CTX_use_PrivateKey(context, key.get()) == 1 &&
         SSL_CTX_check_private_key(context) == 1;
}

}  // namespace

Result<std::shared_ptr<const TlsFiles>> TlsFiles::Open(std::string chain_path,
                                                       std::string key_path) {
  const std::shared_ptr<TlsFiles> files(new TlsFiles(std::move(chain_path), std::move(key_path)));
  files->seen_ = files->tried_ = files->Read();
  RECKV_RETURN_IF_ERROR(files->Use(files->tried_));
  std::error_code ignored;
  if (std::filesystem::is_regular_file(files->chain_path_, ignored) &&
      std::filesystem::is_regular_file(files->key_path_, ignored)) {
    files->polling_.emplace(kTlsPollInterval, [self = files.get()] { self->Poll(); });
  }
  return std::shared_ptr<const TlsFiles>(files);
}

std::shared_ptr<const KeyPair> TlsFiles::current() const {
  const MutexLock lock(mutex_);
  return current_;
}

TlsFiles::Texts TlsFiles::Read() const {
  const Result<std::string> chain = ReadTextFile(chain_path_, kMiB);
  if (!chain.ok()) return {"", "", "--tls-cert: " + chain.status().message()};
  const Result<std::string> key = ReadTextFile(key_path_, kMiB);
  if (!key.ok()) return {"", "", "--tls-key: " + key.status().message()};
  return {*chain, *key, ""};
}

Status TlsFiles::Use(const Texts& texts) {
  if (!texts.error.empty()) return InvalidArgument("%s", texts.error);
  const absl::Cleanup clear_errors = [] { ERR_clear_error(); };
  const std::shared_ptr<SSL_CTX> context(SSL_CTX_new(TLS_server_method()), SSL_CTX_free);
  if (!context || !UseChain(texts.chain, context.get())) {
    const char* const reason = ERR_reason_error_string(ERR_peek_last_error());
    return InvalidArgument("--tls-cert: cannot use %s (%s); give a whole certificate chain in PEM",
                           chain_path_, reason != nullptr ? reason : "unknown error");
  }
  if (!UseKey(texts.key, context.get())) {
    return InvalidArgument(
        "--tls-key: %s is not the certificate's key; give that, in PEM and unencrypted", key_path_);
  }
  SSL_CTX_set_min_proto_version(context.get(), TLS1_2_VERSION);
  SSL_CTX_set_options(context.get(), SSL_OP_NO_COMPRESSION);
  auto pair = std::make_shared<const KeyPair>(KeyPair{texts.chain, texts.key, context});
  const MutexLock lock(mutex_);
  current_ = std::move(pair);
  return {};
}

void TlsFiles::Poll() {
  Texts texts = Read();
  if (std::exchange(seen_, texts) != texts || texts == tried_) return;
  const Status used = Use(texts);
  tried_ = std::move(texts);
  if (used.ok())
    return LogInfo("new connections get the certificate that is now in %s", chain_path_);
  LogWarning("keeping the old certificate: %s", used.message());
}

}  // namespace reckv::serving
