// OpenSSL's settings for the connections to one store, kept up with their PEM files.
#pragma once

#include <memory>
#include <string>
#include <utility>

#include "base/config/remote_url.h"
#include "base/mutex.h"

struct ssl_ctx_st;

namespace reckv {

// Empties this thread's queue of OpenSSL errors, and gives their cause.
std::string TakeSslError();

// Thread-safe.
class TlsClientSettings {
 public:
  using Context = std::shared_ptr<ssl_ctx_st>;

  explicit TlsClientSettings(TlsFiles files) : files_(std::move(files)) {}

  // Reads the files if they have changed. While they cannot be used, as when a certificate has been
  // renewed and its key not yet, it gives the last context. So it fails only if there is none.
  Result<Context> Current();

 private:
  const TlsFiles files_;
  Mutex mutex_;
  Context context_ ABSL_GUARDED_BY(mutex_);
  std::string stamp_ ABSL_GUARDED_BY(mutex_);  // Of the files that `context_` was made from.
  bool warned_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace reckv
