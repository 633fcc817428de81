#include "base/config/remote_url.h"

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/status.h"

namespace reckv {
namespace {

constexpr int kDefaultPort = 6379;
constexpr int kMaxPort = 65535;
constexpr size_t kMaxEndpoints = 256;
constexpr size_t kMaxSocketPathBytes = 107;  // The kernel's limit.

enum class Carrier : uint8_t { kTcp, kTls, kUnixSocket };
struct Scheme {
  absl::string_view prefix;
  Carrier carrier;
};
constexpr auto kSchemes = std::to_array<Scheme>({{"redis://", Carrier::kTcp},
                                                 {"valkey://", Carrier::kTcp},
                                                 {"rediss://", Carrier::kTls},
                                                 {"valkeys://", Carrier::kTls},
                                                 {"unix://", Carrier::kUnixSocket},
                                                 {"redis+unix://", Carrier::kUnixSocket},
                                                 {"valkey+unix://", Carrier::kUnixSocket}});

Status Malformed(const char* fault) {
  return InvalidArgument(
      "remote_url %s; give redis://[:password@]host:port[,host:port], the same with rediss:// for "
      "TLS, or unix:///path",
      fault);
}

Status NoDatabases() {
  return InvalidArgument(
      "remote_url has a path or a database other than 0; drop it, and set cache_namespace to keep "
      "tenants apart");
}

// A '%' that starts no escape stands for itself.
std::string PercentDecode(absl::string_view text) {
  std::string plain;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '%' && i + 2 < text.size() && absl::ascii_isxdigit(text[i + 1]) &&
        absl::ascii_isxdigit(text[i + 2])) {
      plain += absl::HexStringToBytes(text.substr(i + 1, 2));
      i += 2;
    } else {
      plain += text[i];
    }
  }
  return plain;
}

Result<Endpoint> ParseEndpoint(absl::string_view text) {
  const bool bracketed = absl::ConsumePrefix(&text, "[");
  const absl::string_view host = text.substr(0, text.find(bracketed ? ']' : ':'));
  text.remove_prefix(host.size());
  const auto fits = [&](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains(bracketed ? ":.%" : ".-_", c);
  };
  if (host.empty() || !std::all_of(host.begin(), host.end(), fits) ||
      (bracketed && !absl::ConsumePrefix(&text, "]"))) {
    return Malformed("has a host that is empty, or neither a name nor an address");
  }
  int port = kDefaultPort;
  if (!text.empty() && (!absl::ConsumePrefix(&text, ":") || !absl::SimpleAtoi(text, &port) ||
                        port < 1 || port > kMaxPort)) {
    return Malformed("has a port that is not a number from 1 to 65535");
  }
  return Endpoint{std::string(host), port};
}

Status ParseEndpoints(absl::string_view text, RemoteUrl& url) {
  if (!absl::ConsumeSuffix(&text, "/0")) absl::ConsumeSuffix(&text, "/");
  if (absl::StrContains(text, '/')) return NoDatabases();
  for (const absl::string_view part : absl::StrSplit(text, ',')) {
    RECKV_ASSIGN_OR_RETURN(Endpoint endpoint, ParseEndpoint(absl::StripAsciiWhitespace(part)));
    if (std::ranges::count(url.endpoints, endpoint) == 0) {
      url.endpoints.push_back(std::move(endpoint));
    }
    if (url.endpoints.size() > kMaxEndpoints) return Malformed("names more than 256 nodes");
  }
  return {};
}

Status ParseSocketPath(absl::string_view text, RemoteUrl& url) {
  std::string path = PercentDecode(text);
  if (!path.starts_with('/') || std::ranges::any_of(path, absl::ascii_iscntrl)) {
    return Malformed("has no absolute path for its socket");
  }
  if (path.size() > kMaxSocketPathBytes) {
    return InvalidArgument("remote_url has a socket path of over %d bytes; move the socket",
                           kMaxSocketPathBytes);
  }
  url.endpoints = {{.socket_path = std::move(path)}};
  return {};
}

// The settings have redis-py's names, so that a URL made for it works here.
Status ParseSetting(absl::string_view setting, RemoteUrl& url) {
  const std::pair<absl::string_view, absl::string_view> parts =
      absl::StrSplit(setting, absl::MaxSplits('=', 1));
  const absl::string_view name = parts.first;
  const std::string value = PercentDecode(parts.second);
  // Anywhere else it would be shown.
  if (absl::StrContains(setting, "password=")) {
    return InvalidArgument(
        "remote_url has a password after '?'; put it first, as in redis://:password@host or "
        "unix://:password@/path");
  }
  if (name == "db") return value == "0" ? Status() : NoDatabases();
  if (!url.tls) {
    return Malformed(absl::StartsWith(name, "ssl") ? "has a TLS setting, but does not ask for TLS"
                                                   : "has a setting after '?'");
  }
  if (name == "ssl_ca_certs") {
    url.tls->authorities = value;
  } else if (name == "ssl_certfile") {
    url.tls->certificate = value;
  } else if (name == "ssl_keyfile") {
    url.tls->key = value;
  } else if (!(name == "ssl_cert_reqs" && absl::EndsWithIgnoreCase(value, "required")) &&
             !(name == "ssl_check_hostname" && absl::EqualsIgnoreCase(value, "true"))) {
    return InvalidArgument(
        "remote_url has an unknown setting, or one that turns off a certificate check, which "
        "cannot be done; use ssl_ca_certs, ssl_certfile or ssl_keyfile");
  }
  return {};
}

// Takes the credentials off the front of `text`.
void ConsumeCredentials(absl::string_view& text, RemoteUrl& url) {
  const size_t at = text.rfind('@');
  if (at == absl::string_view::npos) return;
  const size_t colon = text.substr(0, at).find(':');
  // As redis-cli reads it, a lone word is the password.
  const size_t start = colon == absl::string_view::npos ? 0 : colon + 1;
  if (start > 0) url.user = PercentDecode(text.substr(0, colon));
  url.password = PercentDecode(text.substr(start, at - start));
  text.remove_prefix(at + 1);
}

}  // namespace

std::string Endpoint::ToString() const {
  if (!socket_path.empty()) return socket_path;
  return absl::StrContains(host, ':') ? absl::StrFormat("[%s]:%d", host, port)
                                      : absl::StrFormat("%s:%d", host, port);
}

Result<RemoteUrl> RemoteUrl::Parse(std::string_view text) {
  absl::string_view rest = absl::StripAsciiWhitespace({text.data(), text.size()});
  const auto* const scheme = std::ranges::find_if(
      kSchemes, [&](const Scheme& one) { return absl::StartsWithIgnoreCase(rest, one.prefix); });
  if (scheme == kSchemes.end()) return Malformed("does not start with a scheme that is known");
  rest.remove_prefix(scheme->prefix.size());

  RemoteUrl url;
  if (scheme->carrier == Carrier::kTls) url.tls.emplace();
  const bool local = scheme->carrier == Carrier::kUnixSocket;
  // A socket's path may hold an '@' of its own.
  if (!local || !absl::StartsWith(rest, "/")) ConsumeCredentials(rest, url);
  const std::pair<absl::string_view, absl::string_view> parts =
      absl::StrSplit(rest, absl::MaxSplits('?', 1));
  RECKV_RETURN_IF_ERROR((local ? ParseSocketPath : ParseEndpoints)(parts.first, url));
  for (const absl::string_view setting : absl::StrSplit(parts.second, '&', absl::SkipEmpty())) {
    RECKV_RETURN_IF_ERROR(ParseSetting(setting, url));
  }
  if (url.tls && url.tls->certificate.empty() && !url.tls->key.empty()) {
    return InvalidArgument("remote_url has ssl_keyfile alone; add ssl_certfile");
  }
  return url;
}

}  // namespace reckv
