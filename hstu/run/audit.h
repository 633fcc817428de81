// Options::audit_share: which hits are checked, and what counts as a mismatch.
#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <span>

#include "device/codec.h"
#include "reckv/kv_cache.h"

namespace reckv {

class Auditor {
 public:
  explicit Auditor(double share) : share_(share) {}

  bool enabled() const { return share_ > 0; }

  // Call it once for each hit. True for the first, and evenly from then on.
  bool Picks() {
    if (!enabled()) return false;
    const auto earlier = static_cast<double>(hits_++);
    return std::ceil((earlier + 1) * share_) > std::ceil(earlier * share_);
  }

  // Rounding is no mismatch: blocks may come from another device or arithmetic, or through a codec.
  static bool Agree(std::span<const float> cached, std::span<const float> uncached, DType dtype,
                    OffloadCodec codec) {
    float tolerance = dtype == DType::kFp32 ? 0.002F : dtype == DType::kFp16 ? 0.01F : 0.05F;
    if (RoundingOf(codec) != OffloadCodec::kNone)
      tolerance += RoundingOf(codec) == OffloadCodec::kInt8 ? 0.02F : 0.3F;
    float largest = 0;
    for (const float value : uncached) largest = std::max(largest, std::abs(value));
    // Small outputs may be small differences of large ones.
    tolerance *= std::max(largest, 0.25F);
    return std::ranges::equal(cached, uncached, [&](float one, float other) {
      return one == other || std::abs(one - other) <= tolerance ||
             (std::isnan(one) && std::isnan(other));
    });
  }

 private:
  const double share_;
  std::atomic<uint64_t> hits_ = 0;
};

}  // namespace reckv
