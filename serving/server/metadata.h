// What the server tells of itself and its models. HTTP sends this JSON, and gRPC makes its messages
// from it, so a new key needs a field in grpc/services/inference.proto.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>

#include "serving/server/service.h"

namespace reckv::serving {

using JsonOrError = std::variant<std::string, Error>;

// A string of JSON, in which bytes that are not UTF-8 are replaced.
std::string JsonString(std::string_view text);

std::string ServerJson();
JsonOrError MetadataJson(const Service& service, const std::string& name,
                         const std::string& version);
// Triton's model configuration, as far as clients read it.
JsonOrError ConfigJson(const Service& service, const std::string& name, const std::string& version);
// Triton's statistics, of every model if `name` is empty.
JsonOrError StatisticsJson(const Service& service, const std::string& name,
                           const std::string& version);
std::string IndexJson(std::span<const IndexEntry> index);

// Nothing if the model is ready. No model is while the server is leaving, though each still
// answers.
std::optional<Error> FindWhyNotReady(const Service& service, const std::string& name,
                                     const std::string& version);

}  // namespace reckv::serving
