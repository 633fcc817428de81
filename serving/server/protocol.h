// The Open Inference Protocol's messages, whichever transport carries them.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "reckv/engine.h"
#include "reckv/status.h"

namespace reckv::serving {

// Each value is its HTTP status.
enum class Fault : uint16_t {
  kBadRequest = 400,
  kNotFound = 404,
  kWrongMethod = 405,
  kTimedOut = 408,
  kTooLarge = 413,
  kShed = 429,
  kCancelled = 499,  // The client has left, as nginx counts it.
  kUnavailable = 503,
};

struct Error {
  // `too_large` says that the call is invalid only for its size.
  static Error Of(const Status& status, bool too_large = false) noexcept;

  Fault fault;
  std::string message;
};

struct Tensor {
  // An integer makes an INT32 tensor INT64.
  void AppendInteger(int64_t value);
  void AppendFloats(std::span<const float> values);
  void AppendString(std::string_view text);

  // Both check the type, and the size against the shape.
  Result<std::vector<int64_t>> Integers() const;
  Result<std::vector<std::string_view>> Strings(size_t most = SIZE_MAX) const;

  std::string name;
  std::string datatype;
  std::vector<int64_t> shape;
  std::string bytes = {};  // Little-endian. Each element of BYTES follows its length, in 4 bytes.
};

struct Parameter {
  std::string name;
  std::string text;
};

// A request may have so many inputs, outputs and parameters of each, and a tensor so many axes.
inline constexpr size_t kMaxParts = 32;

// Parsing JSON into ids takes at most so many times its size.
inline constexpr size_t kParsedJsonFactor = 20;

struct InferRequest {
  // Null if there is none.
  const Tensor* Input(std::string_view name) const;
  // The memory of everything but the id.
  uint64_t HeldBytes() const;

  std::string model;
  std::string version;  // If it is empty, the server chooses.
  std::string id;
  std::vector<Tensor> inputs;
  std::vector<std::string> outputs;  // If it names none, the model chooses.
  std::vector<Parameter> parameters;
  Deadline deadline = kNoDeadline;  // The transport's own.
};

struct InferResponse {
  std::string model;
  std::string version;  // It is empty unless exactly one version of one model has answered.
  std::string id;
  std::vector<Tensor> outputs;
};

struct TensorInfo {
  std::string name;
  std::string datatype;
  std::vector<int64_t> shape;  // -1 for any length.
  bool optional = false;

  bool operator==(const TensorInfo&) const = default;
};

struct ModelInfo {
  std::string name;
  std::string version;
  std::vector<TensorInfo> inputs = {};
  std::vector<TensorInfo> outputs = {};
  std::vector<Parameter> parameters = {};  // Of its config. Their texts need no escapes.
};

// A model's tensors extend those of NVIDIA's HSTU client. docs/serve.md lists them.
ModelInfo DescribeTensors(std::string name, std::string version, const ModelDescription& model);

// What the calls for metadata and configuration give.
struct ModelMetadata : ModelInfo {
  std::vector<std::string> versions;  // Those that the call covers, oldest first.
};

enum class ModelState : uint8_t { kReady, kLoading, kUnloading, kUnavailable };
constexpr const char* StateName(ModelState state) {
  return std::array{"READY", "LOADING", "UNLOADING", "UNAVAILABLE"}[static_cast<size_t>(state)];
}

// Its texts may hold any bytes, since they quote the names of folders.
struct IndexEntry {
  std::string name;
  std::string version;
  ModelState state = ModelState::kReady;
  std::string reason = {};
};

// Refuses an input or an output that the model lacks or that is named twice, and a missing input.
Status CheckTensorNames(const InferRequest& request, const ModelInfo& model);

}  // namespace reckv::serving
