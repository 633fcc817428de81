// What `reckv serve` is told, by its flags and its config file.
#pragma once

#include <optional>
#include <string>

#include "cli/program.h"
#include "serving/server/transport.h"

namespace reckv::tools {

struct ServeSettings {
  serving::RepositorySettings models;
  serving::TransportSettings transport;
  serving::CallLimits limits;
  uint64_t max_connections = 1024;  // On each port.
  std::string host = "127.0.0.1";
  int http_port = 8000;
  int grpc_port = 8001;
  std::string tls_cert;
  std::string tls_key;
  bool wait_for_model = false;
  double drain_s = 2;
};

// Gives nothing if the flags asked only for help.
Result<std::optional<ServeSettings>> ParseServeSettings(cli::Arguments arguments);

}  // namespace reckv::tools
