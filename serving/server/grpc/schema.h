// The descriptors of the files in services/, and what the server does with them.
#pragma once

#include <string>
#include <string_view>

#include "reckv/status.h"

namespace reckv::serving {

// Serialises the response of the method at that path from protobuf's JSON form of it.
Result<std::string> ResponseFromJson(std::string_view method, const std::string& json);

// Answers a serialised ServerReflectionRequest, in JSON. gRPC's own reflection would list nothing,
// since it knows only services that have generated code.
std::string ReflectionJson(const std::string& message);

}  // namespace reckv::serving
