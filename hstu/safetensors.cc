#include "hstu/safetensors.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "base/units.h"
#include "hstu/model_json.h"

namespace reckv {
namespace {

static_assert(std::endian::native == std::endian::little, "Tensors are used where they are mapped");

constexpr size_t kMaxHeaderBytes = 16 * kMiB;
constexpr size_t kMaxDimensions = 8;
constexpr size_t kMaxTensorNameBytes = 1024;

// 0 for a type that no model uses.
size_t ElementBytesOf(const std::string& dtype) {
  if (dtype == "BF16" || dtype == "F16") return 2;
  if (dtype == "F32") return 4;
  return dtype == "I64" ? 8 : 0;
}

Result<std::vector<int64_t>> ReadSizes(const Json& entry, const char* key) {
  const auto is_size = [](const Json& value) {
    return value.is_number_unsigned() &&
           value.get<uint64_t>() <= uint64_t{std::numeric_limits<int64_t>::max()};
  };
  const Json list = entry.contains(key) ? entry[key] : Json();
  if (!list.is_array() || list.size() > kMaxDimensions ||
      !std::all_of(list.begin(), list.end(), is_size)) {
    return InvalidArgument("%s is %s, not a list of up to %d sizes; export the model again", key,
                           Excerpt(list), kMaxDimensions);
  }
  return list.get<std::vector<int64_t>>();
}

Result<StoredTensor> ReadEntry(const Json& entry, std::span<const std::byte> data) {
  if (!entry.contains("dtype") || !entry["dtype"].is_string()) {
    return InvalidArgument("has no dtype in %s; export the model again", Excerpt(entry));
  }
  StoredTensor tensor{.dtype = entry["dtype"].get<std::string>()};
  RECKV_ASSIGN_OR_RETURN(tensor.shape, ReadSizes(entry, "shape"));
  RECKV_ASSIGN_OR_RETURN(const std::vector<int64_t> offsets, ReadSizes(entry, "data_offsets"));
  if (offsets.size() != 2 || offsets[0] > offsets[1]) {
    return InvalidArgument("data_offsets is [%s], not [begin, end]; export the model again",
                           absl::StrJoin(offsets, ", "));
  }
  if (static_cast<size_t>(offsets[1]) > data.size()) {
    return InvalidArgument("ends at byte %d of %d, so the file is cut short; copy it again",
                           offsets[1], data.size());
  }
  tensor.bytes = data.subspan(offsets[0], offsets[1] - offsets[0]);

  size_t needed_bytes = ElementBytesOf(tensor.dtype);
  if (needed_bytes == 0) return tensor;
  bool overflow = false;
  for (const int64_t size : tensor.shape) {
    overflow |= __builtin_mul_overflow(needed_bytes, size, &needed_bytes);
  }
  if (overflow || needed_bytes != tensor.bytes.size()) {
    return InvalidArgument("has %d bytes, which does not fit %s [%s]; export the model again",
                           tensor.bytes.size(), tensor.dtype, absl::StrJoin(tensor.shape, ", "));
  }
  return tensor;
}

Status CheckDisjoint(const StoredTensors& tensors) {
  std::map<const std::byte*, const StoredTensors::value_type*> by_start;
  const auto overlap = [](const auto* one, const auto* other) {
    return InvalidArgument("tensors %s and %s overlap; export the model again", one->first,
                           other->first);
  };
  for (const auto& named : tensors) {
    if (named.second.bytes.empty()) continue;
    const auto [place, fresh] = by_start.emplace(named.second.bytes.data(), &named);
    if (!fresh) return overlap(place->second, &named);
  }
  const StoredTensors::value_type* previous = nullptr;
  for (const auto& [start, named] : by_start) {
    if (previous != nullptr && start < std::to_address(previous->second.bytes.end())) {
      return overlap(previous, named);
    }
    previous = named;
  }
  return {};
}

Result<std::string_view> FindHeader(std::span<const std::byte> file) {
  const std::string_view text(reinterpret_cast<const char*>(file.data()), file.size());
  if (text.starts_with("version https://git-lfs")) {
    return InvalidArgument("is a Git LFS pointer; fetch the weights with `git lfs pull`");
  }
  if (text.starts_with("PK\3\4")) {
    return InvalidArgument("is a zip archive, as torch.save writes; save it with safetensors");
  }
  uint64_t header_bytes = 0;
  if (file.size() < sizeof(header_bytes)) {
    return InvalidArgument("has only %d bytes, so it is cut short; copy it again", file.size());
  }
  std::memcpy(&header_bytes, file.data(), sizeof(header_bytes));
  if (header_bytes > kMaxHeaderBytes) {
    return InvalidArgument(
        "declares a header of %d bytes, over the limit of %d; check that it is a safetensors file",
        header_bytes, kMaxHeaderBytes);
  }
  if (header_bytes > file.size() - sizeof(header_bytes)) {
    return InvalidArgument("has %d bytes but a header of %d, so it is cut short; copy it again",
                           file.size(), header_bytes);
  }
  return text.substr(sizeof(header_bytes), header_bytes);
}

}  // namespace

Result<StoredTensors> ParseSafetensors(std::span<const std::byte> file) {
  RECKV_ASSIGN_OR_RETURN(const std::string_view text, FindHeader(file));
  const Result<Json> header = ParseJsonObject(text);
  if (!header.ok()) return header.status().At("header");
  const std::span<const std::byte> data = file.subspan(sizeof(uint64_t) + text.size());

  StoredTensors tensors;
  for (auto entry = header->begin(); entry != header->end(); ++entry) {
    const std::string& name = entry.key();
    if (name == "__metadata__") continue;
    if (name.size() > kMaxTensorNameBytes ||
        std::ranges::any_of(name, [](unsigned char c) { return c < ' '; })) {
      return InvalidArgument("tensor name %s is not one line of at most %d bytes; rename it",
                             Excerpt(name), kMaxTensorNameBytes);
    }
    Result<StoredTensor> tensor = ReadEntry(entry.value(), data);
    if (!tensor.ok()) return tensor.status().At("tensor " + name);
    tensors.emplace(name, *std::move(tensor));
  }
  RECKV_RETURN_IF_ERROR(CheckDisjoint(tensors));
  return tensors;
}

}  // namespace reckv
