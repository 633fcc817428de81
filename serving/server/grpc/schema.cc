#include "serving/server/grpc/schema.h"

#include <grpcpp/support/status_code_enum.h>

#include <memory>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "base/status.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/descriptor.pb.h"
#include "google/protobuf/util/json_util.h"
#include "google/protobuf/util/type_resolver_util.h"
#include "wire.pb.h"

namespace reckv::serving {
namespace {

namespace protobuf = google::protobuf;

// A serialised FileDescriptorSet. None of its files imports another.
constexpr unsigned char kDescriptors[] = {
#include "services.inc"
};

struct Schema {
  Schema() {
    protobuf::FileDescriptorSet files;
    files.ParseFromArray(kDescriptors, sizeof(kDescriptors));
    for (const protobuf::FileDescriptorProto& file : files.file())
      services.emplace_back(pool.BuildFile(file)->service(0)->full_name());
  }

  protobuf::DescriptorPool pool;
  const std::unique_ptr<protobuf::util::TypeResolver> types{
      protobuf::util::NewTypeResolverForDescriptorPool("", &pool)};
  std::vector<std::string> services;
};

const Schema& TheSchema() {
  static const Schema* const schema = new Schema;
  return *schema;
}

std::string FileJson(const protobuf::FileDescriptor& file) {
  protobuf::FileDescriptorProto described;
  file.CopyTo(&described);
  file.CopyJsonNameTo(&described);
  return Formatted(R"({"file_descriptor_response":{"file_descriptor_proto":["%s"]}})",
                   absl::Base64Escape(described.SerializeAsString()));
}

}  // namespace

Result<std::string> ResponseFromJson(std::string_view method, const std::string& json) {
  const Schema& schema = TheSchema();
  const protobuf::MethodDescriptor* const described = schema.pool.FindMethodByName(
      absl::StrReplaceAll(std::string(method.substr(1)), {{"/", "."}, {".v1alpha.", ".v1."}}));
  std::string message;
  const auto converted = protobuf::util::JsonToBinaryString(
      schema.types.get(), "/" + described->output_type()->full_name(), json, &message);
  if (converted.ok()) return message;
  return Unavailable("the answer does not fit its message (%s); call over HTTP, and report this",
                     converted.ToString());
}

std::string ReflectionJson(const std::string& message) {
  const Schema& schema = TheSchema();
  wire::ReflectionRequest request;
  if (!request.ParseFromString(message)) request.Clear();
  if (request.has_list()) {
    return Formatted(R"({"list_services_response":{"service":[{"name":"%s"}]}})",
                     absl::StrJoin(schema.services, R"("},{"name":")"));
  }
  if (const auto* const file = schema.pool.FindFileByName(request.file())) return FileJson(*file);
  if (const auto* const file = schema.pool.FindFileContainingSymbol(request.symbol()))
    return FileJson(*file);
  if (const auto* const type = schema.pool.FindMessageTypeByName(request.extended_type())) {
    return Formatted(R"({"all_extension_numbers_response":{"base_type_name":"%s"}})",
                     type->full_name());
  }
  return Formatted(R"({"error_response":{"error_code":%d,"error_message":"%s"}})", grpc::NOT_FOUND,
                   "the server has no such file, symbol or extension; list its services");
}

}  // namespace reckv::serving
