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

struct TransportSettings {
  size_t max_body_bytes = size_t{32} << 20;
  size_t max_connections = 1024;  // Of each transport.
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
  // Takes over a connected, non-blocking socket. One thread calls it.
  virtual void Adopt(int socket) = 0;
};

// HTTP/1.1, on Boost.Asio and with Beast's parser. Fails if the certificate or its key is unusable.
Result<std::unique_ptr<Transport>> StartHttp(Service& service, const TransportSettings& settings);
Result<std::unique_ptr<Transport>> StartGrpc(Service& service, const TransportSettings& settings);

}  // namespace reckv::serving
