#include "storage/ssd/ssd_format.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <cstring>
#include <utility>

#include "absl/strings/ascii.h"
#include "base/status.h"

namespace reckv {
namespace {

constexpr std::array<char, 8> kMagic = {'R', 'e', 'c', 'K', 'V', 's', 's', 'd'};

// The magic, the version and the checksum keep their places in every version.
struct StoredHeader {
  std::array<char, 8> magic;
  uint32_t version;
  uint32_t layers;
  uint64_t layer_bytes;
  uint32_t codec;
  uint32_t label_bytes;
  std::array<char, 256> label;
  uint64_t closing_stamp;
  std::array<std::byte, kFileHeaderBytes - 304> zeros;
  uint64_t checksum;
};
static_assert(sizeof(StoredHeader) == kFileHeaderBytes);

struct StoredRecord {
  BlockInfo info;
  uint64_t sequence;
  uint32_t codec;
  uint32_t state;
  uint64_t checksum;
};
static_assert(sizeof(StoredRecord) == kRecordBytes);

// Of everything in a struct before its last member, which is the checksum.
template <typename Stored>
uint64_t ChecksumOf(const Stored& stored, uint64_t seed) {
  return Hash64(std::as_bytes(std::span(&stored, 1)).first(offsetof(Stored, checksum)), seed);
}

}  // namespace

std::string Geometry::Describe() const { return Formatted("layers=%d %s", image.layers(), label); }

uint64_t NewClosingStamp() {
  return std::chrono::system_clock::now().time_since_epoch().count() | 1;
}

void EncodeFileHeader(const FileHeader& fields, std::span<std::byte, kFileHeaderBytes> into) {
  const Geometry& geometry = fields.geometry;
  StoredHeader header = {.magic = kMagic,
                         .version = kSsdFormatVersion,
                         .layers = static_cast<uint32_t>(geometry.image.layers()),
                         .layer_bytes = geometry.image.layer_bytes(),
                         .codec = geometry.image.codec(),
                         .closing_stamp = fields.closing_stamp};
  header.label_bytes = geometry.label.copy(header.label.data(), header.label.size() - 1);
  header.checksum = ChecksumOf(header, 0);
  std::memcpy(into.data(), &header, sizeof(header));
}

Result<std::optional<FileHeader>> DecodeFileHeader(
    std::span<const std::byte, kFileHeaderBytes> bytes) {
  const std::optional<FileHeader> damaged;
  StoredHeader header{};
  std::memcpy(&header, bytes.data(), sizeof(header));
  if (header.magic != kMagic || header.checksum != ChecksumOf(header, 0)) return damaged;
  if (header.version > kSsdFormatVersion) {
    return InvalidArgument(
        "its format is version %d, and this RecKV reads up to version %d; upgrade RecKV, or name "
        "another ssd_cache_dir",
        header.version, kSsdFormatVersion);
  }
  if (header.layers == 0 || header.layers > kMaxLayers || header.layer_bytes == 0 ||
      header.layer_bytes > kMaxImageBytes / header.layers ||
      header.label_bytes >= header.label.size()) {
    return damaged;
  }
  std::string label(header.label.data(), header.label_bytes);
  if (!std::ranges::all_of(label, absl::ascii_isprint)) return damaged;
  return std::optional(FileHeader{
      {.image = {header.layers, header.layer_bytes, header.codec}, .label = std::move(label)},
      header.closing_stamp});
}

SlotFormat::SlotFormat(Geometry geometry)
    : geometry_(std::move(geometry)),
      seed_(Hash64(std::as_bytes(std::span(geometry_.label)), image().image_bytes())) {}

RecordBytes SlotFormat::Encode(SlotId slot, const SlotRecord& record) const {
  StoredRecord stored = {.info = record.info,
                         .sequence = record.sequence,
                         .codec = image().codec(),
                         .state = static_cast<uint32_t>(record.state)};
  stored.checksum = ChecksumOf(stored, seed_ + Index(slot));
  return std::bit_cast<RecordBytes>(stored);
}

std::optional<SlotRecord> SlotFormat::Decode(SlotId slot, const RecordBytes& bytes) const {
  const auto stored = std::bit_cast<StoredRecord>(bytes);
  if (stored.checksum != ChecksumOf(stored, seed_ + Index(slot)) ||
      stored.state > static_cast<uint32_t>(SlotState::kMixed)) {
    return std::nullopt;
  }
  return SlotRecord{.state = static_cast<SlotState>(stored.state),
                    .info = stored.info,
                    .sequence = stored.sequence};
}

SlotRecord SlotFormat::Checked(const SlotRecord& record, std::span<const std::byte> image) const {
  const std::optional<BlockInfo> held = geometry_.image.Identify(image.data());
  const bool vouched =
      held ? record.state != SlotState::kEmpty && held->owner == record.info.owner
           : image[0] == std::byte{0} && std::memcmp(&image[0], &image[1], image.size() - 1) == 0;
  return vouched ? record : SlotRecord{SlotState::kMixed, held.value_or(BlockInfo())};
}

}  // namespace reckv
