// TLS 1.2 or later, on OpenSSL. hiredis has it only from 1.0 on, and then only through its buffers.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/config/remote_url.h"
#include "storage/redis/byte_stream.h"
#include "storage/redis/tls_settings.h"

namespace reckv {

// What the connections to one store share. Thread-safe.
class TlsClient {
 public:
  // Reads `files`, and again for a new connection if they have changed. `seeds` are the nodes that
  // the user named.
  static Result<TlsClient> Create(const TlsFiles& files, const std::vector<Endpoint>& seeds);

  // The stream writes nothing until the peer has shown a trusted certificate for `host`. One for a
  // seed will do as well, because a managed cluster may list its nodes by address, all under the
  // certificate of its own name. The thread that uses the stream must block SIGPIPE.
  Result<std::unique_ptr<ByteStream>> Connect(int socket, const std::string& host) const;

 private:
  std::unique_ptr<TlsClientSettings> settings_;
  std::vector<std::string> seed_hosts_;
};

}  // namespace reckv
