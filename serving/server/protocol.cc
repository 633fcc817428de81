#include "serving/server/protocol.h"

#include <algorithm>
#include <cstring>
#include <new>

#include "absl/strings/str_join.h"
#include "base/config/nearest_name.h"
#include "base/quote.h"
#include "base/status.h"

namespace reckv::serving {
namespace {

Status CheckCount(const Tensor& tensor, size_t found) {
  double expected = 1;
  for (const int64_t length : tensor.shape) expected *= static_cast<double>(length);
  if (expected == static_cast<double>(found) &&
      std::ranges::none_of(tensor.shape, [](int64_t length) { return length < 0; })) {
    return {};
  }
  return InvalidArgument("%s has %d elements and the shape [%s]; make them agree", tensor.name,
                         found, absl::StrJoin(tensor.shape, ", "));
}

template <typename Element>
std::vector<int64_t> Widen(std::string_view bytes) {
  std::vector<int64_t> values(bytes.size() / sizeof(Element));
  for (size_t i = 0; i < values.size(); ++i) {
    Element value = 0;
    std::memcpy(&value, &bytes[i * sizeof(value)], sizeof(value));
    values[i] = value;
  }
  return values;
}

Status CheckNames(const char* kind, const std::vector<std::string>& given,
                  std::span<const TensorInfo> known) {
  for (const std::string& name : given) {
    RECKV_RETURN_IF_ERROR(FindByName(kind, name, known).status());
    if (std::ranges::count(given, name) > 1)
      return InvalidArgument("%s %s appears twice; keep one", kind, name);
  }
  return {};
}

}  // namespace

Error Error::Of(const Status& status, bool too_large) noexcept {
  Error error = {Fault::kUnavailable, "out of memory"};  // Which fits in the string itself.
  if (status.code() == StatusCode::kResourceExhausted) error.fault = Fault::kShed;
  if (status.code() == StatusCode::kInvalidArgument)
    error.fault = too_large ? Fault::kTooLarge : Fault::kBadRequest;
  try {
    error.message = status.message();
  } catch (const std::bad_alloc&) {
  }
  return error;
}

void Tensor::AppendInteger(int64_t value) {
  if (datatype == "INT32") datatype = "INT64";
  bytes.append(reinterpret_cast<const char*>(&value), sizeof(value));
}

void Tensor::AppendFloats(std::span<const float> values) {
  bytes.append(reinterpret_cast<const char*>(values.data()), values.size_bytes());
}

void Tensor::AppendString(std::string_view text) {
  const auto length = static_cast<uint32_t>(text.size());
  bytes.append(reinterpret_cast<const char*>(&length), sizeof(length)).append(text);
}

Result<std::vector<int64_t>> Tensor::Integers() const {
  const bool narrow = datatype == "INT32";
  if (!narrow && datatype != "INT64" && datatype != "UINT64")
    return InvalidArgument("%s is %s; give INT64", name, Quote(datatype));
  const size_t element_bytes = narrow ? sizeof(int32_t) : sizeof(int64_t);
  if (bytes.size() % element_bytes != 0) {
    return InvalidArgument("%s has %d bytes; give %d for each element", name, bytes.size(),
                           element_bytes);
  }
  RECKV_RETURN_IF_ERROR(CheckCount(*this, bytes.size() / element_bytes));
  return narrow ? Widen<int32_t>(bytes) : Widen<int64_t>(bytes);
}

Result<std::vector<std::string_view>> Tensor::Strings(size_t most) const {
  if (datatype != "BYTES") return InvalidArgument("%s is %s; give BYTES", name, Quote(datatype));
  std::vector<std::string_view> strings;
  for (std::string_view rest = bytes; !rest.empty();) {
    if (strings.size() == most)
      return InvalidArgument("%s has over %d strings (max_queued_requests); split the call", name,
                             most);
    uint32_t length = 0;
    std::memcpy(&length, rest.data(), std::min(sizeof(length), rest.size()));
    if (sizeof(length) + length > rest.size()) {
      return InvalidArgument("%s[%d] is cut short; put each string's length before it, in 4 bytes",
                             name, strings.size());
    }
    strings.push_back(rest.substr(sizeof(length), length));
    rest.remove_prefix(sizeof(length) + length);
  }
  RECKV_RETURN_IF_ERROR(CheckCount(*this, strings.size()));
  return strings;
}

const Tensor* InferRequest::Input(std::string_view name) const {
  const auto found = std::ranges::find(inputs, name, &Tensor::name);
  return found == inputs.end() ? nullptr : &*found;
}

uint64_t InferRequest::HeldBytes() const {
  uint64_t bytes = model.size() + version.size();
  for (const Tensor& input : inputs)
    bytes += input.name.size() + input.datatype.size() + input.bytes.size();
  for (const std::string& output : outputs) bytes += output.size();
  for (const auto& [name, text] : parameters) bytes += name.size() + text.size();
  return bytes;
}

ModelInfo DescribeTensors(std::string name, std::string version, const ModelDescription& model) {
  ModelInfo info = {std::move(name), std::move(version)};
  info.inputs = {{"USER_IDS", "INT64", {-1}},
                 {"TOKEN_LENGTHS", "INT64", {-1}},
                 {"TOKENS", "INT64", {-1}},
                 {"NUM_CANDIDATES", "INT64", {-1}, model.retrieves},
                 {"TIMESTAMPS", "INT64", {-1}, !model.uses_time},
                 {"TIME", "INT64", {-1}, true}};
  info.outputs = {{"OUTPUT", "FP32", {-1, model.num_outputs}},
                  {"RANKED_ITEMS", "INT64", {-1}},
                  {"RANKED_SCORES", "FP32", {-1}},
                  {"RANKED_LENGTHS", "INT64", {-1}},
                  {"TOKEN_COUNTS", "INT64", {-1, 5}},
                  {"TIMINGS", "FP32", {-1, 3}}};
  if (model.retrieves) info.outputs.push_back({"USER_VECTOR", "FP32", {-1, model.hidden_size}});
  return info;
}

Status CheckTensorNames(const InferRequest& request, const ModelInfo& model) {
  std::vector<std::string> inputs;
  inputs.reserve(request.inputs.size());
  for (const Tensor& tensor : request.inputs) inputs.push_back(tensor.name);
  RECKV_RETURN_IF_ERROR(CheckNames("input", inputs, model.inputs));
  for (const TensorInfo& input : model.inputs) {
    if (!input.optional && request.Input(input.name) == nullptr)
      return InvalidArgument("the input %s is missing; add it", input.name);
  }
  return CheckNames("output", request.outputs, model.outputs);
}

}  // namespace reckv::serving
