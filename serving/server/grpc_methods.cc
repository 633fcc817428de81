#include "serving/server/grpc_methods.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "base/bad_alloc.h"
#include "base/quote.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/wire_format_lite.h"
#include "inference.pb.h"
#include "serving/server/transport.h"

namespace reckv::serving {
namespace {

using Outcome = std::variant<std::string, Error>;

constexpr std::string_view kService = "/inference.GRPCInferenceService/";

std::string_view NameOf(std::string_view method) {
  return method.starts_with(kService) ? method.substr(kService.size()) : "";
}

std::string TextOf(const wire::Parameter::Value& value) {
  using Value = wire::Parameter::Value;
  switch (value.kind_case()) {
    case Value::kFlag:
      return value.flag() ? "true" : "false";
    case Value::kInteger:
      return absl::StrCat(value.integer());
    case Value::kNatural:
      return absl::StrCat(value.natural());
    case Value::kNumber:
      return absl::StrFormat("%.17g", value.number());
    case Value::kText:
    case Value::KIND_NOT_SET:
      break;
  }
  return value.text();
}

// An empty entry takes two bytes here and some hundred once parsed, so they are counted first.
bool HasFewFields(const std::string& message) {
  using Format = google::protobuf::internal::WireFormatLite;
  google::protobuf::io::CodedInputStream input(reinterpret_cast<const uint8_t*>(message.data()),
                                               static_cast<int>(message.size()));
  for (size_t fields = 0; fields <= 4 * kMaxParts; ++fields) {
    const uint32_t tag = input.ReadTag();
    if (tag == 0 || !Format::SkipField(&input, tag)) return true;
  }
  return false;
}

Result<InferRequest> ReadRequest(wire::InferRequest& message, Deadline deadline) {
  InferRequest request = {.id = message.id(), .deadline = deadline};
  const bool raw = message.raw_inputs_size() > 0;
  if (raw && message.raw_inputs_size() != message.inputs_size()) {
    return InvalidArgument("raw_input_contents has %d entries for %d inputs; give one for each",
                           message.raw_inputs_size(), message.inputs_size());
  }
  for (int i = 0; i < message.inputs_size(); ++i) {
    const wire::Tensor& input = message.inputs(i);
    if (std::cmp_greater(input.shape_size(), kMaxParts))
      return InvalidArgument("%s has %d axes; give one", Quote(input.name()), input.shape_size());
    Tensor& tensor = request.inputs.emplace_back(
        Tensor{input.name(), input.datatype(), {input.shape().begin(), input.shape().end()}});
    if (raw) {
      tensor.bytes = std::move(*message.mutable_raw_inputs(i));
      continue;
    }
    const wire::Tensor::Contents& contents = input.contents();
    for (const int32_t value : contents.int32s()) tensor.AppendInteger(value);
    for (const int64_t value : contents.int64s()) tensor.AppendInteger(value);
    for (const uint64_t value : contents.uint64s())
      tensor.AppendInteger(static_cast<int64_t>(value));
    for (const std::string& text : contents.strings()) tensor.AppendString(text);
  }
  for (const wire::InferRequest::Output& output : message.outputs()) {
    if (output.parameters_size() > 0)
      return InvalidArgument(
          "an output asks for shared memory or classes; ask for the plain tensor");
    request.outputs.push_back(output.name());
  }
  for (const wire::Parameter& parameter : message.parameters())
    request.parameters.push_back({parameter.name(), TextOf(parameter.value())});
  return request;
}

template <typename Described>
void Describe(const Described& tensor, wire::Tensor& message) {
  message.set_name(tensor.name);
  message.set_datatype(tensor.datatype);
  message.mutable_shape()->Add(tensor.shape.begin(), tensor.shape.end());
}

void WriteResponse(InferResponse& response, wire::InferResponse& message) {
  message.set_model(response.model);
  message.set_version(response.version);
  message.set_id(response.id);
  for (Tensor& tensor : response.outputs) {
    Describe(tensor, *message.add_outputs());
    message.add_raw_outputs(std::move(tensor.bytes));
  }
}

Cancel Infer(Service& service, bool streams, const std::string& bytes, Deadline deadline,
             GrpcReply reply) {
  wire::InferRequest message;
  Result<InferRequest> request = CatchingBadAlloc([&]() -> Result<InferRequest> {
    if (HasFewFields(bytes) && message.ParseFromString(bytes))
      return ReadRequest(message, deadline);
    return InvalidArgument("the message is no ModelInferRequest of at most %d tensors; send one",
                           kMaxParts);
  });
  const Reply answer = [&service, streams, id = message.id(),
                        reply = std::move(reply)](std::variant<InferResponse, Error> outcome) {
    wire::StreamResponse whole;
    if (const Error* const error = std::get_if<Error>(&outcome)) {
      if (!streams) return reply(*error);
      service.metrics().CountError("grpc", error->fault);
      whole.set_error(error->message);
      whole.mutable_response()->set_id(id);
    } else {
      WriteResponse(std::get<InferResponse>(outcome), *whole.mutable_response());
    }
    if (streams) {
      wire::Parameter& last = *whole.mutable_response()->add_parameters();
      last.set_name("triton_final_response");
      last.mutable_value()->set_flag(true);
    }
    reply(streams ? whole.SerializeAsString() : whole.response().SerializeAsString());
  };
  if (request.ok() || !message.model().empty())
    return service.Infer(message.model(), message.version(), std::move(request), answer);
  answer(Error::Of(request.status()));
  return {};
}

Outcome Verdict(bool yes) {
  wire::Verdict verdict;
  verdict.set_yes(yes);
  return verdict.SerializeAsString();
}

std::variant<ModelInfo, Error> Find(Service& service, const std::string& message) {
  wire::ModelName model;
  if (model.ParseFromString(message)) return service.Describe(model.name(), model.version());
  return Error{Fault::kBadRequest, "the message names no model; send its name"};
}

Outcome ServerMetadata(Service& /*service*/, const std::string& /*message*/) {
  wire::ServerMetadata server;
  server.set_name(kServerName);
  server.set_version(RECKV_VERSION);
  for (const char* extension : kExtensions) server.add_extensions(extension);
  return server.SerializeAsString();
}

std::string MetadataOf(const ModelInfo& info) {
  wire::ModelMetadata model;
  model.set_name(info.name);
  model.add_versions(info.version);
  model.set_platform(kServerName);
  for (const TensorInfo& tensor : info.inputs) Describe(tensor, *model.add_inputs());
  for (const TensorInfo& tensor : info.outputs) Describe(tensor, *model.add_outputs());
  return model.SerializeAsString();
}

std::string ConfigOf(const ModelInfo& info) {
  const auto describe = [](const TensorInfo& tensor, auto* message) {
    // The numbers of Triton's DataType.
    message->set_type(tensor.datatype == "INT64" ? 9 : tensor.datatype == "FP32" ? 11 : 13);
    message->set_name(tensor.name);
    message->mutable_shape()->Add(tensor.shape.begin(), tensor.shape.end());
    return message;
  };
  wire::ConfigResponse response;
  wire::ConfigResponse::Config& config = *response.mutable_config();
  config.set_name(info.name);
  config.set_platform(kServerName);
  for (const TensorInfo& tensor : info.inputs)
    describe(tensor, config.add_inputs())->set_is_optional(tensor.optional);
  for (const TensorInfo& tensor : info.outputs) describe(tensor, config.add_outputs());
  return response.SerializeAsString();
}

template <std::string (*kFormat)(const ModelInfo&)>
Outcome OfModel(Service& service, const std::string& message) {
  const std::variant<ModelInfo, Error> found = Find(service, message);
  if (const Error* const error = std::get_if<Error>(&found)) return *error;
  return kFormat(std::get<ModelInfo>(found));
}

Outcome Index(Service& service, const std::string& /*message*/) {
  wire::IndexResponse index;
  for (const ModelInfo& info : service.List()) {
    wire::IndexResponse::Model& model = *index.add_models();
    model.set_name(info.name);
    model.set_version(info.version);
    model.set_state("READY");
  }
  return index.SerializeAsString();
}

// A method that answers at once.
struct Query {
  std::string_view name;
  Outcome (*answer)(Service&, const std::string& message);
};

const Query* FindQuery(std::string_view method) {
  static constexpr auto kQueries = std::to_array<Query>({
      {"ServerLive",
       [](Service& service, const std::string&) { return Verdict(service.CheckLive().ok()); }},
      {"ServerReady",
       [](Service& service, const std::string&) { return Verdict(service.CheckReady().ok()); }},
      {"ModelReady",
       [](Service& service, const std::string& message) {
         return Verdict(std::holds_alternative<ModelInfo>(Find(service, message)));
       }},
      {"ServerMetadata", ServerMetadata},
      {"ModelMetadata", OfModel<MetadataOf>},
      {"ModelConfig", OfModel<ConfigOf>},
      {"RepositoryIndex", Index},
  });
  const auto* const found = std::ranges::find(kQueries, NameOf(method), &Query::name);
  return found == kQueries.end() ? nullptr : found;
}

}  // namespace

bool IsGrpcStream(std::string_view method) { return NameOf(method) == "ModelStreamInfer"; }

bool IsGrpcMethod(std::string_view method) {
  return NameOf(method) == "ModelInfer" || IsGrpcStream(method) || FindQuery(method) != nullptr;
}

Cancel CallGrpcMethod(Service& service, std::string_view method, const std::string& message,
                      Deadline deadline, GrpcReply reply) {
  const Query* const query = FindQuery(method);
  if (query == nullptr)
    return Infer(service, IsGrpcStream(method), message, deadline, std::move(reply));
  reply(query->answer(service, message));
  return {};
}

}  // namespace reckv::serving
