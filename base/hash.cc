#include "base/hash.h"

#include <xxhash.h>

#ifdef RECKV_XXHASH_DISPATCH
#include <xxh_x86dispatch.h>  // Redirects the XXH3 functions to versions chosen at run time.
#endif

namespace reckv {

uint64_t Hash64(std::span<const std::byte> bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

Digest Hash128(std::span<const std::byte> bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return {.high = hash.high64, .low = hash.low64};
}

}  // namespace reckv
