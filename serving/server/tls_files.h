// The server's certificate and key, which are renewed while it runs.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "base/mutex.h"
#include "reckv/status.h"
#include "serving/server/periodic_task.h"

struct ssl_ctx_st;

namespace reckv::serving {

// A certificate chain and the key that fits it, in PEM and as OpenSSL's context for a server.
struct KeyPair {
  std::string chain;
  std::string key;
  std::shared_ptr<ssl_ctx_st> context;
};

// Reads both files twice a second. It compares their text, so it does not matter how they are
// replaced, and it acts once that has stopped changing. A pipe is read only at the start.
class TlsFiles {
 public:
  static Result<std::shared_ptr<const TlsFiles>> Open(std::string chain_path, std::string key_path);

  // The last pair that was usable. Any thread may call it.
  std::shared_ptr<const KeyPair> current() const;

 private:
  struct Texts {
    bool operator==(const Texts&) const = default;

    std::string chain;
    std::string key;
    std::string error;  // Why a file could not be read, if so.
  };

  TlsFiles(std::string chain_path, std::string key_path)
      : chain_path_(std::move(chain_path)), key_path_(std::move(key_path)) {}
  Texts Read() const;
  Status Use(const Texts& texts);
  void Poll();

  const std::string chain_path_;
  const std::string key_path_;
  Texts seen_;   // What the last poll read.
  Texts tried_;  // What was last used or refused.
  mutable Mutex mutex_;
  std::shared_ptr<const KeyPair> current_ ABSL_GUARDED_BY(mutex_);
  std::optional<PeriodicTask> polling_;
};

}  // namespace reckv::serving
