// Calls a running server over HTTP/1.1, through libcurl. It uses no proxy of the environment's,
// follows no redirect, and never sends a call twice.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cli/flags.h"
#include "reckv/status.h"

namespace reckv::cli {

struct ServerUrl {
  // Takes [http[s]://[USER:PASSWORD@]]HOST[:PORT][/PREFIX]. With neither a scheme nor a port, the
  // port is the default one of `reckv serve`.
  static Result<ServerUrl> Parse(const std::string& text);

  std::string base;   // A route, which starts with a slash, can be appended to it.
  std::string shown;  // The same without the credentials.
  std::string host;   // An IPv6 address has no brackets here.
  std::string port;
};

// Makes `text` one segment of a URL's path.
std::string EscapeForPath(const std::string& text);

struct HttpCall {
  std::string url;
  std::optional<std::string> body = {};   // With one, the call is a POST.
  std::vector<std::string> headers = {};  // Each is "Name: value".
  double timeout_s = 0;
  // If set, the call has a connection of its own to this "IP:PORT". The URL's host is still the
  // name for TLS and in the Host header.
  std::string address = {};
};

struct HttpReply {
  enum class End : uint8_t { kAnswered, kNoConnection, kTimedOut, kBroken };

  bool ok() const { return end == End::kAnswered && status == 200; }
  // Names the kind of a failure in a word or two, as "HTTP 429".
  std::string Cause() const;
  // Gives one line on a failure, with the server's own message if there is one.
  std::string Detail() const;
  std::string Explain() const { return Cause() + ": " + Detail(); }

  // The protocol's binary tensors follow the JSON of a body.
  std::string_view json() const { return std::string_view(body).substr(0, json_bytes); }
  std::string_view binary() const { return std::string_view(body).substr(json().size()); }

  End end = End::kAnswered;
  int status = 0;
  std::string body;
  size_t json_bytes = SIZE_MAX;
  std::string error;  // It is empty if there was an answer.
};

// Any number of threads may share a client.
class HttpClient {
 public:
  // This leaves half of a server's default --max-connections to its other clients.
  static constexpr size_t kMaxOpenCalls = 512;

  using Done = std::function<void(HttpReply)>;

  // Certificates are checked against `ca_file`, or against the system's if that is empty.
  static Result<std::unique_ptr<HttpClient>> Start(const std::string& ca_file);
  // Waits for the open calls.
  virtual ~HttpClient() = default;

  // Returns at once, unless kMaxOpenCalls are open. `done` runs once, on the client's thread, and
  // must not call the client.
  virtual void Send(HttpCall call, Done done) = 0;
  // Waits until the `done` of every call so far has returned.
  virtual void Drain() = 0;

  HttpReply Call(HttpCall call);
};

// --ca-file, which stores into `path`.
Flag CaFileFlag(std::string& path);

}  // namespace reckv::cli
