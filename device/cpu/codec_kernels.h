#pragma once

#include <cstddef>
#include <span>

#include "device/codec.h"
#include "reckv/types.h"

namespace reckv::cpu {

// Converts one layer of one page between `dtype` and its encoded form, on one SIMD target.
struct CodecKernels {
  const char* target;
  void (*encode)(const EncodedLayer& layer, DType dtype, const std::byte* page, std::byte* encoded);
  void (*decode)(const EncodedLayer& layer, DType dtype, const std::byte* encoded, std::byte* page);
  // Codec none. Large copies go around the processor's caches.
  void (*copy)(const std::byte* from, size_t bytes, std::byte* to);
};

// Those that this processor runs, best first.
std::span<const CodecKernels* const> SupportedCodecKernels();

}  // namespace reckv::cpu
