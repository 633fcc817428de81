#include "serving/server/grpc/methods.h"

#include <climits>

#include "absl/strings/str_cat.h"
#include "base/quote.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/wire_format_lite.h"
#include "serving/server/grpc/queries.h"
#include "serving/server/transport.h"
#include "wire.pb.h"

namespace reckv::serving {
namespace {

constexpr std::string_view kInfer = "/inference.GRPCInferenceService/ModelInfer";
constexpr std::string_view kStreamInfer = "/inference.GRPCInferenceService/ModelStreamInfer";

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

template <typename Message>
Status CheckParametersOf(const Message& tensor) {
  for (const wire::Parameter& parameter : tensor.parameters()) {
    RECKV_RETURN_IF_ERROR(
        CheckTensorParameter(tensor.name(), parameter.name(), TextOf(parameter.value())));
  }
  return {};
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
    RECKV_RETURN_IF_ERROR(CheckParametersOf(input));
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
    RECKV_RETURN_IF_ERROR(CheckParametersOf(output));
    request.outputs.push_back(output.name());
  }
  for (const wire::Parameter& parameter : message.parameters())
    request.parameters.push_back({parameter.name(), TextOf(parameter.value())});
  return {};
}

void WriteResponse(InferResponse& response, wire::InferResponse& message) {
  message.set_model(response.model);
  message.set_version(response.version);
  message.set_id(response.id);
  for (Tensor& tensor : response.outputs) {
    wire::Tensor& output = *message.add_outputs();
    output.set_name(tensor.name);
    output.set_datatype(tensor.datatype);
    output.mutable_shape()->Add(tensor.shape.begin(), tensor.shape.end());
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
  bool IsCompressed(std::string_view body) const override { return IsPackedMessage(body); }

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

bool HasUse(std::string_view method, GrpcQuery::Use use) {
  const GrpcQuery* const query = GrpcQuery::Find(method);
  return query != nullptr && query->use == use;
}

void AnswerQuery(Service& service, const GrpcQuery& query, const GrpcMessage& message,
                 const GrpcReply& reply) {
  std::variant<std::string, Error> outcome = query.Ask(service, message);
  Reservation memory(service.budget());
  // The answers of a stream pile up while its client takes none.
  if (const auto* const answer = std::get_if<std::string>(&outcome);
      answer != nullptr && query.use == GrpcQuery::Use::kStream) {
    if (const Status room = memory.Resize(answer->size()); !room.ok()) outcome = Error::Of(room);
  }
  reply(std::move(outcome), std::move(memory));
}

}  // namespace

// gRPC would unpack a message without any limit, so it is told to leave that to us. It does not say
// which messages are packed. But no request starts as gzip does, or with an odd-numbered integer
// field, as zlib does.
bool IsPackedMessage(std::string_view message) {
  return !message.empty() && (message[0] == '\x1f' || (message[0] & 0x8f) == 0x08);
}

bool IsGrpcStream(std::string_view method) {
  return method == kStreamInfer || HasUse(method, GrpcQuery::Use::kStream);
}

bool IsGrpcMethod(std::string_view method) {
  return method == kInfer || method == kStreamInfer || GrpcQuery::Find(method) != nullptr;
}

bool IsGrpcProbe(std::string_view method) { return HasUse(method, GrpcQuery::Use::kProbe); }

CallHandle CallGrpcMethod(Service& service, std::string_view method, GrpcMessage message,
                          Deadline deadline, GrpcReply reply) {
  if (const GrpcQuery* const query = GrpcQuery::Find(method)) {
    AnswerQuery(service, *query, message, reply);
    return {};
  }
  auto exchange = std::make_unique<GrpcExchange>(service, IsGrpcStream(method), std::move(message),
                                                 std::move(reply));
  exchange->request.deadline = deadline;
  return service.Infer(std::move(exchange), Reservation(service.budget()));
}

}  // namespace reckv::serving
