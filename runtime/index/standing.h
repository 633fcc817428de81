#pragma once

#include <cstdint>

namespace reckv {

// Some bits of the hash that a model version's keys start from. They only steer eviction, so two
// versions that share them lose nothing but hits.
using VersionTag = uint32_t;
inline constexpr int kVersionTagBits = 24;
constexpr VersionTag VersionTagIn(uint64_t bits) { return bits % (1 << kVersionTagBits); }

// What a step is to the blocks of one history.
enum class Use : uint8_t {
  kSpare,      // It works ahead of a request that may never come.
  kRequest,    // It is a request of a user who had no blocks.
  kReturning,  // It is a request of a user who had some.
};

// What eviction knows of one copy of a block.
struct Standing {
  static Standing OfComputed(VersionTag version, Use use) {
    return {version, use == Use::kSpare, use == Use::kReturning};
  }
  // The standing of a copy that a step of `wanted_by` loads from this one.
  Standing OfCopy(VersionTag wanted_by, Use use) const {
    return {wanted_by, use == Use::kSpare || !requested(), requested()};
  }
  Standing After(Use use) const {
    return use == Use::kSpare ? *this
                              : Standing{version, false, requested() || use == Use::kReturning};
  }

  // Whether a request has used any copy of the block.
  bool requested() const { return !spare || reused; }

  VersionTag version : kVersionTagBits = 0;
  bool spare : 1 = false;   // No request has used this copy.
  bool reused : 1 = false;  // The block has been hit, or its owner has.
};

}  // namespace reckv
