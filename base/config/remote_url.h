#pragma once

#include <compare>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "reckv/status.h"

namespace reckv {

struct Endpoint {
  std::string host;  // A name, or an address without brackets.
  int port = 0;
  std::string socket_path;  // A Unix socket, in place of those two.

  std::string ToString() const;
  auto operator<=>(const Endpoint&) const = default;
};

// PEM files. Any may be empty.
struct TlsFiles {
  std::string authorities;  // To trust in place of the system's.
  std::string certificate;  // For a server that checks its clients.
  std::string key;          // Of that certificate, unless its file holds the key too.
};

// redis[s]://[[user]:password@]host[:port][,host[:port]]...[?setting=value[&...]], the same with
// valkey[s], or unix://[[user]:password@]/path.
struct RemoteUrl {
  // An error never repeats any of `text`: in a malformed URL, any part may be the password.
  static Result<RemoteUrl> Parse(std::string_view text);

  std::string user;
  std::string password;
  std::vector<Endpoint> endpoints;
  std::optional<TlsFiles> tls;
};

}  // namespace reckv
