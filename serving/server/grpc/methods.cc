#include "serving/server/grpc/methods.h"

#include <algorithm>
#include <array>
#include <climits>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "base/quote.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/wire_format_lite.h"
#include "inference.pb.h"
#include "serving/server/inflate.h"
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
      return Formatted("%.17g", value.number());
    case Value::kText:
    case Value::KIND_NOT_SET:
      break;
  }
  return value.text();
}

// gRPC would unpack a message without any limit, so it is told to leave that to us. It does not say
// which messages are packed. But no request starts as gzip does, or with an odd-numbered integer
// field, as zlib does.
bool IsPacked(std::string_view message) {
  return !message.empty() && (message[0] == '\x1f' || (message[0] & 0x8f) == 0x08);
}

// The bytes of the raw inputs. Nothing if the message has more fields than any valid one.
std::optional<size_t> RawInputBytes(std::string_view message) {
  using Format = google::protobuf::internal::WireFormatLite;
  google::protobuf::io::CodedInputStream input(reinterpret_cast<const uint8_t*>(message.data()),
                                               static_cast<int>(message.size()));
  size_t bytes = 0;
  for (size_t fields = 0; fields <= 4 * kMaxParts; ++fields) {
    const uint32_t tag = input.ReadTag();
    const int start = input.CurrentPosition();
    if (tag == 0 || !Format::SkipField(&input, tag)) return bytes;
    if (tag == Format::MakeTag(wire::InferRequest::kRawInputsFieldNumber,
                               Format::WIRETYPE_LENGTH_DELIMITED))
      bytes += input.CurrentPosition() - start;
  }
  return std::nullopt;
}

Status ReadRequest(wire::InferRequest& message, InferRequest& request) {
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
  return {};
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

class GrpcExchange final : public Exchange {
 public:
  GrpcExchange(Service& service, bool streams, GrpcMessage message, GrpcReply reply)
      : service_(service),
        streams_(streams),
        message_(std::move(message)),
        reply_(std::move(reply)) {}

  size_t body_bytes() const override { return message_.bytes; }
  std::string TakeBody() override { return message_.take(); }
  bool IsCompressed(std::string_view body) const override { return IsPacked(body); }

  uint64_t DecodingBytes(std::string_view body) const override {
    // An empty entry takes two bytes in a message, and about a hundred once parsed.
    constexpr uint64_t kParsedFactor = 48;
    const size_t raw_bytes = RawInputBytes(body).value_or(body.size());
    return raw_bytes + kParsedFactor * (body.size() - raw_bytes);
  }

  Status Decode(std::string_view body) override {
    wire::InferRequest message;
    const bool parsed =
        RawInputBytes(body) && message.ParseFromArray(body.data(), static_cast<int>(body.size()));
    request.model = std::move(*message.mutable_model());
    request.version = std::move(*message.mutable_version());
    request.id = std::move(*message.mutable_id());
    if (parsed) return ReadRequest(message, request);
    return InvalidArgument("the message is no ModelInferRequest of at most %d tensors; send one",
                           kMaxParts);
  }

  uint64_t EncodingBytes(const InferResponse& response) const override {
    uint64_t bytes = 2 * kKiB + 2 * response.id.size();
    for (const Tensor& tensor : response.outputs) bytes += tensor.bytes.size();
    return bytes;
  }

  Status Encode(InferResponse response) override {
    if (EncodingBytes(response) > INT_MAX)
      return InvalidArgument("the response would be over gRPC's limit of 2 GiB; split the call");
    wire::StreamResponse whole;
    WriteResponse(response, *whole.mutable_response());
    encoded_ = Serialize(whole);
    return {};
  }

  void End(std::optional<Error> error, Reservation memory) noexcept override {
    if (error && !(streams_ && EncodeError(*error))) return reply_(*std::move(error), {});
    memory.ShrinkTo(encoded_.size());
    reply_(std::move(encoded_), std::move(memory));
  }

 private:
  std::string Serialize(wire::StreamResponse& whole) const {
    if (!streams_) return whole.response().SerializeAsString();
    wire::Parameter& last = *whole.mutable_response()->add_parameters();
    last.set_name("triton_final_response");
    last.mutable_value()->set_flag(true);
    return whole.SerializeAsString();
  }

  // Gives false if there is no memory for it.
  bool EncodeError(const Error& error) try {
    wire::StreamResponse whole;
    whole.set_error(error.message);
    whole.mutable_response()->set_id(std::move(request.id));
    encoded_ = Serialize(whole);
    service_.metrics().CountError("grpc", error.fault);
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }

  Service& service_;
  const bool streams_;
  GrpcMessage message_;
  const GrpcReply reply_;
  std::string encoded_;
};

Outcome Verdict(bool yes) {
  wire::Verdict verdict;
  verdict.set_yes(yes);
  return verdict.SerializeAsString();
}

std::variant<ModelMetadata, Error> Find(Service& service, const std::string& message) {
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

std::string MetadataOf(const ModelMetadata& info) {
  wire::ModelMetadata model;
  model.set_name(info.name);
  for (const std::string& version : info.versions) model.add_versions(version);
  model.set_platform(kServerName);
  for (const TensorInfo& tensor : info.inputs) Describe(tensor, *model.add_inputs());
  for (const TensorInfo& tensor : info.outputs) Describe(tensor, *model.add_outputs());
  return model.SerializeAsString();
}

std::string ConfigOf(const ModelMetadata& info) {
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

template <std::string (*kFormat)(const ModelMetadata&)>
Outcome OfModel(Service& service, const std::string& message) {
  const std::variant<ModelMetadata, Error> found = Find(service, message);
  if (const Error* const error = std::get_if<Error>(&found)) return *error;
  return kFormat(std::get<ModelMetadata>(found));
}

// A client refuses a whole message for one string that is not UTF-8.
std::string AsciiOf(const std::string& text) {
  return std::ranges::all_of(text, absl::ascii_isascii) ? text : absl::CHexEscape(text);
}

Outcome Index(Service& service, const std::string& message) {
  wire::IndexRequest request;
  if (!request.ParseFromString(message))
    return Error{Fault::kBadRequest, "the message is no RepositoryIndexRequest; send one"};
  wire::IndexResponse index;
  for (const IndexEntry& entry : service.Index(request.ready())) {
    wire::IndexResponse::Model& model = *index.add_models();
    model.set_name(AsciiOf(entry.name));
    model.set_version(AsciiOf(entry.version));
    model.set_state(StateName(entry.state));
    model.set_reason(AsciiOf(entry.reason));
  }
  return index.SerializeAsString();
}

// A method that answers at once.
struct Query {
  std::string_view name;
  Outcome (*answer)(Service&, const std::string& message);
};

Outcome Ask(Service& service, const Query& query, const GrpcMessage& message) {
  constexpr size_t kMaxBytes = 32 * kKiB;
  if (message.bytes <= kMaxBytes) {
    const std::string bytes = message.take();
    if (!IsPacked(bytes)) return query.answer(service, bytes);
    const Result<std::optional<std::string>> plain = Inflate(bytes, kMaxBytes);
    if (!plain.ok()) return Error::Of(plain.status());
    if (*plain) return query.answer(service, **plain);
  }
  return Error{Fault::kTooLarge,
               "the message is over 32 KiB; send at most a model's name and version"};
}

const Query* FindQuery(std::string_view method) {
  static constexpr auto kQueries = std::to_array<Query>({
      {"ServerLive",
       [](Service& service, const std::string&) { return Verdict(service.CheckLive().ok()); }},
      {"ServerReady",
       [](Service& service, const std::string&) { return Verdict(service.CheckReady().ok()); }},
      {"ModelReady",
       [](Service& service, const std::string& message) {
         return Verdict(std::holds_alternative<ModelMetadata>(Find(service, message)));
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

bool IsGrpcProbe(std::string_view method) {
  return NameOf(method) == "ServerLive" || NameOf(method) == "ServerReady";
}

CallHandle CallGrpcMethod(Service& service, std::string_view method, GrpcMessage message,
                          Deadline deadline, GrpcReply reply) {
  if (const Query* const query = FindQuery(method)) {
    reply(Ask(service, *query, message), {});
    return {};
  }
  auto exchange = std::make_unique<GrpcExchange>(service, IsGrpcStream(method), std::move(message),
                                                 std::move(reply));
  exchange->request.deadline = deadline;
  return service.Infer(std::move(exchange), Reservation(service.budget()));
}

}  // namespace reckv::serving
