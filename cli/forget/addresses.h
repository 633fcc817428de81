// The addresses behind the URLs of --server.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cli/http_client.h"

namespace reckv::tools {

struct ServerAddress {
  cli::ServerUrl url;
  std::string address;  // "IP:PORT". It is empty if the host's name did not resolve.
  Status lookup;
  // A name such as localhost has both loopback addresses, and a server listens on one. If only such
  // a name led to this address, this is the index of the other.
  std::optional<size_t> other_loopback;
};

// Gives every address of every URL, in their order. An address comes again under another name
// or path, since a proxy there may lead those to another replica.
std::vector<ServerAddress> ResolveAll(std::span<const cli::ServerUrl> urls);

}  // namespace reckv::tools
