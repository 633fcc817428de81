// The HTTP and gRPC front ends.
#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <memory>
#include <string>

#include "serving/server/service.h"

namespace reckv::serving {

inline constexpr const char* kServerName = "reckv";
inline constexpr std::array kExtensions = {"binary_tensor_data", "model_configuration"};
// A connection that has had a request, or gRPC's handshake, is closed after so long without one.
inline constexpr auto kIdleTimeout = std::chrono::seconds(300);
inline constexpr const char* kTooManyConnections =
    "the server has too many connections (--max-connections, or its limit on open files); reuse "
    "yours, or try again later";

struct TransportSettings {
  // For the messages that gRPC is still receiving, whose size it keeps to itself.
  size_t grpc_buffer_bytes = 256 * kMiB;
  // To send a whole request, or to take a whole response.
  std::chrono::milliseconds client_timeout = std::chrono::seconds(10);
  // Both in PEM, or both empty for no TLS.
  std::string certificate;
  std::string private_key;
};

class Transport {
 public:
  // Lets the calls under way end, and closes every connection.
  virtual ~Transport() = default;
  // Takes over a connected, non-blocking socket, unless it throws. A `spare` connection is answered
  // only about health and metrics. One thread calls it.
  virtual void Adopt(int socket, bool spare) = 0;
};

// HTTP/1.1, on Boost.Asio and with Beast's parser. Fails if the certificate or its key is unusable.
Result<std::unique_ptr<Transport>> StartHttp(Service& service, const TransportSettings& settings);
Result<std::unique_ptr<Transport>> StartGrpc(Service& service, const TransportSettings& settings);

}  // namespace reckv::serving
