// The bytes of an SSD cache folder; docs/internals/formats.md describes them. Every later release
// must read what this one writes.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "reckv/status.h"
#include "storage/block_image.h"
#include "storage/io/file.h"

namespace reckv {

inline constexpr uint32_t kSsdFormatVersion = 1;
inline constexpr const char* kIndexFileName = "reckv.index";
inline constexpr const char* kDataFileName = "reckv.data";

// Both files start with the same header, so either can vouch for the other.
inline constexpr size_t kFileHeaderBytes = kSectorBytes;
inline constexpr size_t kRecordBytes = 64;

enum class SlotId : uint32_t {};
inline constexpr uint32_t kMaxSlots = (uint32_t{1} << 31) - 1;
constexpr uint32_t Index(SlotId slot) { return static_cast<uint32_t>(slot); }

// What a folder's blocks look like. A folder serves only the geometry that it was made for.
struct Geometry {
  ImageLayout image;
  std::string label;  // The owner's name for what is inside a layer; at most 255 bytes.

  std::string Describe() const;
  bool operator==(const Geometry&) const = default;
};

enum class SlotState : uint8_t {
  kEmpty = 0,    // Holds nobody's bytes.
  kBlock = 1,    // Holds the block of its record.
  kDropped = 2,  // No longer served, but still holds the bytes of its record's owner.
  kMixed = 3,    // A write began and is not known to have ended; the bytes could be anyone's.
};

struct SlotRecord {
  SlotState state = SlotState::kEmpty;
  BlockInfo info;
  uint64_t sequence = 0;  // Higher is newer, across all the folders of a cache.

  bool operator==(const SlotRecord&) const = default;
};

using RecordBytes = std::array<std::byte, kRecordBytes>;

struct FileHeader {
  Geometry geometry;
  // A cache that has synced everything and closes gives both files one new stamp, and the next one
  // sets it to 0 before it writes. Without a stamp, the records may be older or newer than the
  // slots.
  uint64_t closing_stamp = 0;
};

uint64_t NewClosingStamp();
void EncodeFileHeader(const FileHeader& fields, std::span<std::byte, kFileHeaderBytes> into);
// Gives nothing for a damaged header, and an error for an intact one of a newer format.
Result<std::optional<FileHeader>> DecodeFileHeader(
    std::span<const std::byte, kFileHeaderBytes> bytes);

// Places and checks the slots of one geometry.
class SlotFormat {
 public:
  explicit SlotFormat(Geometry geometry);

  const Geometry& geometry() const { return geometry_; }
  const ImageLayout& image() const { return geometry_.image; }

  static uint64_t RecordOffset(SlotId slot) {
    return kFileHeaderBytes + uint64_t{Index(slot)} * kRecordBytes;
  }
  uint64_t ImageOffset(SlotId slot) const {
    return kFileHeaderBytes + Index(slot) * image().image_bytes();
  }

  RecordBytes Encode(SlotId slot, const SlotRecord& record) const;
  // Gives nothing for a record that is damaged, misplaced or of another geometry.
  std::optional<SlotRecord> Decode(SlotId slot, const RecordBytes& bytes) const;
  // What `record` should say of a slot whose bytes are `image`. If they may be anyone's but its
  // owner's, that is kMixed, with the block that they hold if they are intact.
  SlotRecord Checked(const SlotRecord& record, std::span<const std::byte> image) const;

 private:
  Geometry geometry_;
  uint64_t seed_;
};

}  // namespace reckv
