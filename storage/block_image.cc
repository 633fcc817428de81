#include "storage/block_image.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/units.h"
#include "storage/io/file.h"

namespace reckv {
namespace {

static_assert(std::endian::native == std::endian::little, "stored structs are little-endian");

// Followed by one 64-bit checksum for each layer.
struct ImageHeader {
  uint64_t checksum;  // Of the rest of this struct and the layers' checksums.
  BlockInfo info;
  uint32_t layers;
  uint32_t codec;
  uint64_t layer_bytes;
};
static_assert(sizeof(ImageHeader) == 64);

constexpr size_t kHeaderAlignment = 256;  // What a GPU's copy engine likes best.
constexpr size_t kLayerAlignment = 64;

constexpr size_t ChecksumOffset(size_t layer) {
  return sizeof(ImageHeader) + layer * sizeof(uint64_t);
}

uint64_t HeaderChecksum(const std::byte* image, size_t layers) {
  return Hash64({image + sizeof(uint64_t), image + ChecksumOffset(layers)}, 0);
}

}  // namespace

ImageLayout::ImageLayout(uint32_t layers, uint64_t layer_bytes, uint32_t codec)
    : layers_(layers),
      codec_(codec),
      layer_bytes_(layer_bytes),
      header_bytes_(RoundUp(ChecksumOffset(layers), kHeaderAlignment)),
      layer_stride_(RoundUp(layer_bytes, kLayerAlignment)),
      image_bytes_(RoundUp(header_bytes_ + layers * layer_stride_, kSectorBytes)) {}

uint64_t ImageLayout::ReadEnd(int layers) const {
  return layers == 0 ? 0 : RoundUp(LayerOffset(layers), kSectorBytes);
}

void ImageLayout::Seal(const BlockInfo& info, std::byte* image) const {
  // A read that went astray may have left someone else's bytes in the gaps.
  std::fill(image, image + header_bytes_, std::byte{0});
  std::fill(image + LayerOffset(layers()), image + image_bytes_, std::byte{0});
  for (int layer = 0; layer < layers(); ++layer) {
    std::fill_n(image + LayerOffset(layer) + layer_bytes_, layer_stride_ - layer_bytes_,
                std::byte{0});
    const uint64_t checksum = LayerChecksum(image, info.key, layer);
    std::memcpy(image + ChecksumOffset(layer), &checksum, sizeof(checksum));
  }
  const ImageHeader header = {
      .checksum = 0, .info = info, .layers = layers_, .codec = codec_, .layer_bytes = layer_bytes_};
  std::memcpy(image, &header, sizeof(header));
  const uint64_t checksum = HeaderChecksum(image, layers_);
  std::memcpy(image, &checksum, sizeof(checksum));
}

std::optional<BlockInfo> ImageLayout::Identify(const std::byte* image) const {
  const std::optional<BlockInfo> info = ReadHeader(image);
  for (int layer = 0; info && layer < layers(); ++layer) {
    if (!Verify(image, info->key, layer)) return std::nullopt;
  }
  return info;
}

std::optional<BlockInfo> ImageLayout::ReadHeader(const std::byte* image) const {
  ImageHeader header{};
  std::memcpy(&header, image, sizeof(header));
  const bool intact = header.checksum == HeaderChecksum(image, layers_) &&
                      header.layers == layers_ && header.codec == codec_ &&
                      header.layer_bytes == layer_bytes_;
  return intact ? std::optional(header.info) : std::nullopt;
}

std::optional<BlockInfo> ImageLayout::InfoOf(std::span<const std::byte> head) {
  ImageHeader header{};
  if (head.size() < sizeof(header)) return std::nullopt;
  std::memcpy(&header, head.data(), sizeof(header));
  if (header.layers > kMaxLayers) return std::nullopt;
  // A model with more layers than `head` has room for must be taken at its word.
  const bool damaged = ChecksumOffset(header.layers) <= head.size() &&
                       header.checksum != HeaderChecksum(head.data(), header.layers);
  return damaged ? std::nullopt : std::optional(header.info);
}

// The checksum is seeded with the key and the layer, so it proves by itself that these are the
// right bytes: the rest of the header need not be trusted, or even intact.
bool ImageLayout::Verify(const std::byte* image, const BlockKey& key, int layer) const {
  uint64_t stored = 0;
  std::memcpy(&stored, image + ChecksumOffset(layer), sizeof(stored));
  return stored == LayerChecksum(image, key, layer);
}

uint64_t ImageLayout::LayerChecksum(const std::byte* image, const BlockKey& key, int layer) const {
  const uint64_t seed = Hash64(std::as_bytes(std::span(&key, 1)), layer);
  return Hash64({image + LayerOffset(layer), layer_bytes_}, seed);
}

}  // namespace reckv
