// The protocol's JSON, with Triton's extension for binary tensors. Pure functions.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "serving/server/protocol.h"

namespace reckv::serving {

// Which outputs the client wants in binary.
struct BinaryOutputs {
  bool Has(const std::string& name) const { return named.contains(name) ? named.at(name) : all; }

  bool all = false;
  std::map<std::string, bool> named;
};

// Takes any bytes. `binary` is what follows the JSON in the body.
Status ParseInferJson(std::string_view json, std::string_view binary, InferRequest& request,
                      BinaryOutputs& outputs);

// It gives only the size of a binary output, whose bytes must follow the JSON. The strings of a
// BYTES output must be JSON themselves, on one line.
void AppendInferJson(const InferResponse& response, const BinaryOutputs& outputs,
                     std::string& json);
// The most that the JSON and the binary outputs take together.
uint64_t MaxInferBytes(const InferResponse& response, const BinaryOutputs& outputs);

std::string ErrorJson(std::string_view message);
// Whether the body of a call to the index has "ready": true. Any other asks for everything.
bool AsksOnlyForReady(std::string_view json);

}  // namespace reckv::serving
