#include "cli/forget/addresses.h"

#include <netdb.h>

#include <array>
#include <memory>
#include <set>

#include "base/status.h"

namespace reckv::tools {
namespace {

Result<std::set<std::string>> Resolve(const cli::ServerUrl& url) {
  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* list = nullptr;
  int error = getaddrinfo(url.host.c_str(), nullptr, &hints, &list);
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(list, freeaddrinfo);
  std::set<std::string> addresses;
  for (const addrinfo* entry = list; entry != nullptr && error == 0; entry = entry->ai_next) {
    std::array<char, NI_MAXHOST> text = {};
    error = getnameinfo(entry->ai_addr, entry->ai_addrlen, text.data(), text.size(), nullptr, 0,
                        NI_NUMERICHOST);
    const std::string ip = text.data();
    addresses.insert((entry->ai_family == AF_INET6 ? '[' + ip + ']' : ip) + ':' + url.port);
  }
  if (error == 0) return addresses;
  return Unavailable("cannot resolve %s: %s; check the name", url.host, gai_strerror(error));
}

}  // namespace

std::vector<ServerAddress> ResolveAll(std::span<const cli::ServerUrl> urls) {
  std::vector<ServerAddress> all;
  std::set<std::string> seen;
  for (const cli::ServerUrl& url : urls) {
    if (!seen.insert(url.shown).second) continue;
    const Result<std::set<std::string>> addresses = Resolve(url);
    if (!addresses.ok()) {
      all.push_back({.url = url, .lookup = addresses.status()});
      continue;
    }
    const size_t first = all.size();
    for (const std::string& address : *addresses) all.push_back({url, address});
    if (*addresses == std::set{"127.0.0.1:" + url.port, "[::1]:" + url.port}) {
      all[first].other_loopback = first + 1;
      all[first + 1].other_loopback = first;
    }
  }
  return all;
}

}  // namespace reckv::tools
