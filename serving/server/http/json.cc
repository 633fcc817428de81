#include "serving/server/http/json.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/json.h"
#include "base/quote.h"
#include "base/status.h"
#include "base/units.h"
#include "serving/server/metadata.h"
#include "serving/server/transport.h"

namespace reckv::serving {
namespace {

Result<std::string> TextOf(JsonValue object, const char* key, const char* place) {
  if (const JsonValue value = object[key]; value.string()) return value.Text();
  return InvalidArgument("%s has no string \"%s\"; add it", place, key);
}

Status CheckParts(JsonValue value, bool is_list) {
  const bool fits = (is_list ? value.is_list() : value.is_object()) && value.size() <= kMaxParts;
  if (fits || value.is_null_or_absent()) return {};
  return InvalidArgument("\"%s\" is no %s of at most %d entries; make it one", value.key(),
                         is_list ? "list" : "object", kMaxParts);
}

Status AppendData(JsonValue list, Tensor& tensor) {
  const bool strings = tensor.datatype == "BYTES";
  for (const JsonValue value : list) {
    if (const std::optional<int64_t> integer = value.integer(); integer && !strings) {
      tensor.AppendInteger(*integer);
    } else if (const std::optional<std::string_view> text = value.string(); text && strings) {
      tensor.AppendString(*text);
    } else if (value.is_list()) {
      RECKV_RETURN_IF_ERROR(AppendData(value, tensor));
    } else {
      return InvalidArgument("the data of %s has %s in it; give only %s", Quote(tensor.name),
                             value.Excerpt(), strings ? "strings" : "integers of at most 64 bits");
    }
  }
  return {};
}

Status CheckTensorParameters(JsonValue tensor, std::string_view name) {
  if (!tensor["parameters"].is_object()) return {};
  for (const JsonValue value : tensor["parameters"]) {
    if (!value.is_null_or_absent())
      RECKV_RETURN_IF_ERROR(CheckTensorParameter(name, value.key(), value.Text()));
  }
  return {};
}

// Takes the tensor's bytes off the front of `binary`, if that is where they are.
Result<Tensor> ParseInput(JsonValue input, std::string_view& binary) {
  Tensor tensor;
  RECKV_ASSIGN_OR_RETURN(tensor.name, TextOf(input, "name", "an input"));
  RECKV_ASSIGN_OR_RETURN(tensor.datatype, TextOf(input, "datatype", "an input"));
  const JsonValue shape = input["shape"];
  for (const JsonValue value : shape) {
    if (const std::optional<int64_t> length = value.integer()) tensor.shape.push_back(*length);
  }
  if (!shape.is_list() || shape.size() > kMaxParts || shape.size() != tensor.shape.size())
    return InvalidArgument("%s has no \"shape\" of whole numbers; add it", Quote(tensor.name));

  RECKV_RETURN_IF_ERROR(CheckTensorParameters(input, tensor.name));
  const JsonValue binary_size = input["parameters"]["binary_data_size"];
  if (binary_size.is_null_or_absent()) {
    if (!input["data"].is_list())
      return InvalidArgument("%s has no list \"data\"; add it", Quote(tensor.name));
    tensor.bytes.reserve(input["data"].size() * sizeof(int64_t));
    RECKV_RETURN_IF_ERROR(AppendData(input["data"], tensor));
    return tensor;
  }
  const std::optional<int64_t> size_bytes = binary_size.natural();
  if (!size_bytes || *size_bytes > std::ssize(binary)) {
    return InvalidArgument(
        "the binary_data_size of %s is not within the %d bytes that are left; correct it or "
        "Inference-Header-Content-Length",
        Quote(tensor.name), binary.size());
  }
  tensor.bytes = binary.substr(0, *size_bytes);
  binary.remove_prefix(tensor.bytes.size());
  return tensor;
}

bool NeedsEscape(char letter) { return letter == '"' || letter == '\\'; }

template <typename Number>
void AppendNumbers(std::string_view bytes, std::string& json) {
  for (size_t offset = 0; offset < bytes.size(); offset += sizeof(Number)) {
    Number value = 0;
    std::memcpy(&value, &bytes[offset], sizeof(value));
    if (offset > 0) json += ',';
    AppendJsonNumber(value, json);
  }
}

void AppendValues(const Tensor& tensor, std::string& json) {
  if (tensor.datatype == "FP32") return AppendNumbers<float>(tensor.bytes, json);
  if (tensor.datatype == "INT64") return AppendNumbers<int64_t>(tensor.bytes, json);
  const std::vector<std::string_view> texts = *tensor.Strings();
  for (const std::string_view& text : texts) {
    json += &text == texts.data() ? "\"" : ",\"";
    for (const char letter : text) {
      if (NeedsEscape(letter)) json += '\\';
      json += letter;
    }
    json += '"';
  }
}

// The most that AppendValues appends.
uint64_t MaxValuesBytes(const Tensor& tensor) {
  constexpr size_t kFloatLetters = sizeof("-1.17549435e-38");
  constexpr size_t kIntegerLetters = sizeof("-9223372036854775808");
  const size_t bytes = tensor.bytes.size();
  if (tensor.datatype == "FP32") return bytes / sizeof(float) * kFloatLetters;
  if (tensor.datatype == "INT64") return bytes / sizeof(int64_t) * kIntegerLetters;
  return bytes + std::ranges::count_if(tensor.bytes, NeedsEscape);
}

}  // namespace

Status ParseInferJson(std::string_view json, std::string_view binary, InferRequest& request,
                      BinaryOutputs& outputs) {
  constexpr const char* kRemedy =
      R"(send {"inputs": [...]}, with Inference-Header-Content-Length if binary data follows)";
  RECKV_ASSIGN_OR_RETURN(const JsonDocument document, JsonDocument::Parse(json, {kRemedy}));
  const JsonValue body = document.root();
  if (!body.is_object()) return InvalidArgument("the body is %s; %s", body.Excerpt(), kRemedy);
  RECKV_RETURN_IF_ERROR(CheckParts(body["inputs"], /*is_list=*/true));
  RECKV_RETURN_IF_ERROR(CheckParts(body["outputs"], /*is_list=*/true));
  RECKV_RETURN_IF_ERROR(CheckParts(body["parameters"], /*is_list=*/false));

  if (!body["id"].is_null_or_absent()) {
    RECKV_ASSIGN_OR_RETURN(request.id, TextOf(body, "id", "the request"));
  }
  for (const JsonValue input : body["inputs"]) {
    RECKV_ASSIGN_OR_RETURN(request.inputs.emplace_back(), ParseInput(input, binary));
  }
  if (!binary.empty()) {
    return InvalidArgument("%d bytes follow the last input; correct each binary_data_size",
                           binary.size());
  }
  for (const JsonValue output : body["outputs"]) {
    RECKV_ASSIGN_OR_RETURN(request.outputs.emplace_back(), TextOf(output, "name", "an output"));
    RECKV_RETURN_IF_ERROR(CheckTensorParameters(output, request.outputs.back()));
    if (const std::optional<bool> wish = output["parameters"]["binary_data"].boolean())
      outputs.named.emplace(request.outputs.back(), *wish);
  }
  outputs.all = body["parameters"]["binary_data_output"].boolean() == true;
  for (const JsonValue value : body["parameters"]) {
    const std::string name(value.key());
    // Of a key that is given twice, the last value counts.
    std::erase_if(request.parameters, [&](const Parameter& other) { return other.name == name; });
    if (!value.is_null_or_absent()) request.parameters.push_back({name, value.Text()});
  }
  return {};
}

void AppendInferJson(const InferResponse& response, const BinaryOutputs& outputs,
                     std::string& json) {
  // Models' and tensors' names need no escapes.
  absl::StrAppend(&json, R"({"model_name":")", response.model, R"(","model_version":")",
                  response.version, "\"");
  if (!response.id.empty()) absl::StrAppend(&json, R"(,"id":)", JsonString(response.id));
  json += R"(,"outputs":[)";
  for (const Tensor& tensor : response.outputs) {
    absl::StrAppend(&json, &tensor == response.outputs.data() ? "" : ",", R"({"name":")",
                    tensor.name, R"(","datatype":")", tensor.datatype, R"(","shape":[)",
                    absl::StrJoin(tensor.shape, ","), "],");
    if (outputs.Has(tensor.name)) {
      absl::StrAppend(&json, R"("parameters":{"binary_data_size":)", tensor.bytes.size(), "}}");
    } else {
      json += R"("data":[)";
      AppendValues(tensor, json);
      json += "]}";
    }
  }
  json += "]}";
}

uint64_t MaxInferBytes(const InferResponse& response, const BinaryOutputs& outputs) {
  constexpr size_t kLettersOfAnEscape = 6;
  uint64_t bytes = kKiB + kLettersOfAnEscape * response.id.size();
  for (const Tensor& tensor : response.outputs)
    bytes += 256 + (outputs.Has(tensor.name) ? tensor.bytes.size() : MaxValuesBytes(tensor));
  return bytes;
}

std::string ErrorJson(std::string_view message) {
  return R"({"error":)" + JsonString(message) + '}';
}

bool AsksOnlyForReady(std::string_view json) {
  const Result<JsonDocument> body = JsonDocument::Parse(json, {.remedy = ""});
  return body.ok() && body->root()["ready"].boolean() == true;
}

}  // namespace reckv::serving
