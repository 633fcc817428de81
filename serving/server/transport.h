// The HTTP and gRPC front ends.
#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

#include "base/quote.h"
#include "base/status.h"
#include "serving/server/service.h"
#include "serving/server/tls_files.h"

namespace reckv::serving {

inline constexpr const char* kServerName = "reckv";
inline constexpr std::array kExtensions = {"binary_tensor_data", "model_configuration",
                                           "statistics"};
// A connection that has had a request, or gRPC's handshake, is closed after so long without one.
inline constexpr auto kIdleTimeout = std::chrono::seconds(300);
// The limit on the headers of an HTTP request, and on the metadata of a gRPC call.
inline constexpr size_t kMaxHeaderBytes = 32 * kKiB;
inline constexpr const char* kTooManyConnections =
    "the server has too many connections (--max-connections, or its limit on open files); reuse "
    "yours, or try again later";

struct TransportSettings {
  // For the messages that gRPC is still receiving, whose size it keeps to itself.
  size_t grpc_buffer_bytes = 256 * kMiB;
  // To send a whole request, or to take a whole response.
  std::chrono::milliseconds client_timeout = std::chrono::seconds(10);
  std::shared_ptr<const TlsFiles> tls;  // For both ports, or null for no TLS.
};

// Refuses a parameter of an input or an output that asks for what the server lacks. Any other
// changes nothing in a tensor's values, and is allowed.
inline Status CheckTensorParameter(std::string_view tensor, std::string_view name,
                                   std::string_view text) {
  if (name != "shared_memory_region" && (name != "classification" || text == "0")) return {};
  return InvalidArgument("%s has the parameter %s, which the server lacks; use the plain tensor",
                         Quote(tensor), std::string(name));
}

class Transport {
 public:
  // Lets the calls under way end, and closes every connection.
  virtual ~Transport() = default;
  // Takes over a connected, non-blocking socket, unless it throws. A `spare` connection is answered
  // only about health and metrics. One thread calls it.
  virtual void Adopt(int socket, bool spare) = 0;
};

// HTTP/1.1, on Boost.Asio and with Beast's parser.
std::unique_ptr<Transport> StartHttp(Service& service, const TransportSettings& settings);
Result<std::unique_ptr<Transport>> StartGrpc(Service& service, const TransportSettings& settings);

}  // namespace reckv::serving
