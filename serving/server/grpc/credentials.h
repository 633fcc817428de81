#pragma once

#include <grpcpp/security/server_credentials.h>

#include <memory>

#include "serving/server/tls_files.h"

namespace reckv::serving {

// Each handshake gets the pair that `tls` has then. Null `tls` gives no TLS. One server uses the
// result, and one thread gives it its connections.
std::shared_ptr<grpc::ServerCredentials> GrpcCredentials(std::shared_ptr<const TlsFiles> tls);

}  // namespace reckv::serving
