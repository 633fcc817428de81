// The gRPC methods that are answered at once: health, metadata, statistics and reflection.
#pragma once

#include <string>
#include <string_view>
#include <variant>

#include "serving/server/grpc/methods.h"

namespace reckv::serving {

// The server asks this query again for as long as its call lasts, and sends each new answer.
inline constexpr std::string_view kHealthWatch = "/grpc.health.v1.Health/Watch";

struct GrpcQuery {
  // The uses are those of IsGrpcProbe and IsGrpcStream.
  enum class Use : uint8_t { kPlain, kProbe, kStream };

  // Null if the method at that path is no query.
  static const GrpcQuery* Find(std::string_view path);
  // Gives the serialised response. It takes any bytes, which may be compressed.
  std::variant<std::string, Error> Ask(Service& service, const GrpcMessage& message) const;

  std::string_view path;
  // Gives the response as JSON, which for most methods is the body that HTTP sends.
  std::variant<std::string, Error> (*answer)(Service&, const std::string& message);
  Use use = Use::kPlain;
};

}  // namespace reckv::serving
