// A block as it lies below the gpu tier: a header with checksums, then its layers. A host page, an
// SSD slot and a remote value hold the same image, so nothing is copied or rearranged between them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "base/hash.h"

namespace reckv {

// A hash of the model and of every token up to the end of the block.
using BlockKey = Digest;

struct BlockKeyHash {
  size_t operator()(const BlockKey& key) const { return key.low; }
};

// What every tier remembers of a block. Stored as it is, so its layout is part of the SSD format.
struct BlockInfo {
  BlockKey key;
  uint64_t parent = 0;  // key.low of the block before it.
  int64_t owner = 0;
  uint32_t history_length = 0;  // Of the history that wrote it.
  uint32_t position = 0;        // Where in that history it starts.

  bool operator==(const BlockInfo&) const = default;
};

inline constexpr uint32_t kMaxLayers = 4096;
inline constexpr uint64_t kMaxImageBytes = uint64_t{1} << 30;

class ImageLayout {
 public:
  ImageLayout(uint32_t layers, uint64_t layer_bytes, uint32_t codec);

  int layers() const { return static_cast<int>(layers_); }
  uint64_t layer_bytes() const { return layer_bytes_; }
  uint32_t codec() const { return codec_; }
  uint64_t header_bytes() const { return header_bytes_; }
  // An image, and every read of one, is a whole number of sectors.
  uint64_t image_bytes() const { return image_bytes_; }
  // How much must be read to have the header and the first `layers` layers; 0 for none.
  uint64_t ReadEnd(int layers) const;
  uint64_t LayerOffset(int layer) const { return header_bytes_ + layer * layer_stride_; }

  // Writes the header and the padding of an image whose layers are in place.
  void Seal(const BlockInfo& info, std::byte* image) const;
  // The block that `image` holds, if its header and all its layers are intact.
  std::optional<BlockInfo> Identify(const std::byte* image) const;
  // The same from the first header_bytes() alone, which say nothing of the layers' health.
  std::optional<BlockInfo> ReadHeader(const std::byte* image) const;
  // The block in an image of any layout that starts with `head`, unless it is too damaged to tell.
  static std::optional<BlockInfo> InfoOf(std::span<const std::byte> head);
  // Whether the image holds `layer` of the block `key`, bit for bit.
  bool Verify(const std::byte* image, const BlockKey& key, int layer) const;

  bool operator==(const ImageLayout&) const = default;

 private:
  uint64_t LayerChecksum(const std::byte* image, const BlockKey& key, int layer) const;

  uint32_t layers_;
  uint32_t codec_;
  uint64_t layer_bytes_;
  uint64_t header_bytes_;
  uint64_t layer_stride_;
  uint64_t image_bytes_;
};

}  // namespace reckv
