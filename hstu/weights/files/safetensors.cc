#include "hstu/weights/files/safetensors.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "absl/strings/str_join.h"
#include "base/quote.h"
#include "base/status.h"
#include "base/units.h"
#include "hstu/weights/files/model_json.h"

namespace reckv {
namespace {

static_assert(std::endian::native == std::endian::little, "Tensors are used as they are stored");

constexpr size_t kMaxHeaderBytes = 16 * kMiB;
// Enough to tell the files that are often mistaken for weights.
constexpr size_t kSignatureBytes = 32;
constexpr size_t kMaxDimensions = 8;
constexpr size_t kMaxTensorNameBytes = 1024;

// 0 for a type that no model uses.
size_t ElementBytesOf(const StoredTensor& tensor) {
  if (const std::optional<DType> dtype = tensor.FloatType()) return ElementBytes(*dtype);
  return tensor.dtype == "I64" ? sizeof(int64_t) : 0;
}

Result<std::vector<int64_t>> ReadSizes(JsonValue entry, const char* key) {
  const JsonValue list = entry[key];
  std::vector<int64_t> sizes;
  for (const JsonValue value : list) {
    if (const std::optional<int64_t> size = value.natural()) sizes.push_back(*size);
  }
  if (list.is_list() && sizes.size() == list.size() && sizes.size() <= kMaxDimensions) return sizes;
  return InvalidArgument("%s is %s, not a list of up to %d sizes; export the model again", key,
                         list.Excerpt(), kMaxDimensions);
}

Result<StoredTensor> ReadEntry(JsonValue entry, FileRange data) {
  if (!entry["dtype"].string())
    return InvalidArgument("has no dtype in %s; export the model again", entry.Excerpt());
  StoredTensor tensor{.dtype = entry["dtype"].Text()};
  RECKV_ASSIGN_OR_RETURN(tensor.shape, ReadSizes(entry, "shape"));
  RECKV_ASSIGN_OR_RETURN(const std::vector<int64_t> offsets, ReadSizes(entry, "data_offsets"));
  if (offsets.size() != 2 || offsets[0] > offsets[1]) {
    return InvalidArgument("data_offsets is [%s], not [begin, end]; export the model again",
                           absl::StrJoin(offsets, ", "));
  }
  if (static_cast<size_t>(offsets[1]) > data.size_bytes) {
    return InvalidArgument("ends at byte %d of %d, so the file is cut short; copy it again",
                           offsets[1], data.size_bytes);
  }
  tensor.range = {data.offset + offsets[0], static_cast<size_t>(offsets[1] - offsets[0])};

  size_t needed_bytes = ElementBytesOf(tensor);
  if (needed_bytes == 0) return tensor;
  bool overflow = false;
  for (const int64_t size : tensor.shape) {
    overflow |= __builtin_mul_overflow(needed_bytes, size, &needed_bytes);
  }
  if (overflow || needed_bytes != tensor.range.size_bytes) {
    return InvalidArgument("has %d bytes, which does not fit %s [%s]; export the model again",
                           tensor.range.size_bytes, tensor.dtype,
                           absl::StrJoin(tensor.shape, ", "));
  }
  return tensor;
}

Status CheckDisjoint(const StoredTensors& tensors) {
  std::multimap<uint64_t, std::string> by_start;
  for (const auto& [name, tensor] : tensors) {
    if (tensor.range.size_bytes > 0) by_start.emplace(tensor.range.offset, name);
  }
  const auto overlap = std::ranges::adjacent_find(by_start, [&](const auto& one, const auto& next) {
    return tensors.at(one.second).range.end() > next.first;
  });
  if (overlap == by_start.end()) return {};
  return InvalidArgument("tensors %s and %s overlap; export the model again", overlap->second,
                         std::next(overlap)->second);
}

Result<std::string> ReadText(WeightsFile& file, FileRange range) {
  std::string text(range.size_bytes, '\0');
  RECKV_RETURN_IF_ERROR(file.Copy(range.offset, std::as_writable_bytes(std::span(text))));
  return text;
}

Result<std::string> ReadHeader(WeightsFile& file) {
  RECKV_ASSIGN_OR_RETURN(const std::string text,
                         ReadText(file, {0, std::min<size_t>(file.size_bytes(), kSignatureBytes)}));
  if (text.starts_with("version https://git-lfs")) {
    return InvalidArgument("is a Git LFS pointer; fetch the weights with `git lfs pull`");
  }
  if (text.starts_with("PK\3\4")) {
    return InvalidArgument("is a zip archive, as torch.save writes; save it with safetensors");
  }
  uint64_t header_bytes = 0;
  if (file.size_bytes() < sizeof(header_bytes)) {
    return InvalidArgument("has only %d bytes, so it is cut short; copy it again",
                           file.size_bytes());
  }
  std::memcpy(&header_bytes, text.data(), sizeof(header_bytes));
  if (header_bytes > kMaxHeaderBytes) {
    return InvalidArgument(
        "declares a header of %d bytes, over the limit of %d; check that it is a safetensors file",
        header_bytes, kMaxHeaderBytes);
  }
  if (header_bytes > file.size_bytes() - sizeof(header_bytes)) {
    return InvalidArgument("has %d bytes but a header of %d, so it is cut short; copy it again",
                           file.size_bytes(), header_bytes);
  }
  return ReadText(file, {sizeof(header_bytes), header_bytes});
}

}  // namespace

std::optional<DType> StoredTensor::FloatType() const {
  if (dtype == "BF16") return DType::kBf16;
  if (dtype == "F16") return DType::kFp16;
  return dtype == "F32" ? std::optional(DType::kFp32) : std::nullopt;
}

Result<StoredTensors> ReadSafetensors(WeightsFile& file) {
  RECKV_ASSIGN_OR_RETURN(const std::string text, ReadHeader(file));
  const Result<JsonDocument> header = ParseModelJson(text);
  if (!header.ok()) return header.status().At("header");
  const uint64_t data_offset = sizeof(uint64_t) + text.size();
  const FileRange data = {data_offset, file.size_bytes() - data_offset};

  StoredTensors tensors;
  for (const JsonValue entry : header->root()) {
    const std::string name(entry.key());
    if (name == "__metadata__") continue;
    if (name.size() > kMaxTensorNameBytes ||
        std::ranges::any_of(name, [](unsigned char c) { return c < ' '; })) {
      return InvalidArgument("tensor name %s is not one line of at most %d bytes; rename it",
                             Quote(name), kMaxTensorNameBytes);
    }
    Result<StoredTensor> tensor = ReadEntry(entry, data);
    if (!tensor.ok()) return tensor.status().At("tensor " + name);
    tensors.emplace(name, *std::move(tensor));
  }
  RECKV_RETURN_IF_ERROR(CheckDisjoint(tensors));
  return tensors;
}

}  // namespace reckv
