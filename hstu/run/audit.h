// Options::audit_share: compares a share of the hits with an uncached pass.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>

#include "hstu/run/page_source.h"

namespace reckv {

// Rounding is no mismatch: blocks may come from another device or arithmetic, or through a codec.
bool AgreeWithinRounding(std::span<const float> cached, std::span<const float> uncached,
                         DType dtype, OffloadCodec codec);

class Auditor {
 public:
  explicit Auditor(double share) : share_(share) {}

  bool enabled() const { return share_ > 0; }

  // Takes a batch that has been run. A wrong hit's blocks are dropped, and its requests get the
  // uncached outputs, so that a mismatch costs the answer nothing.
  void Check(const Batch& batch, WrapSources wrap, ModelStats& counted);

 private:
  // Call it once for each hit. It picks the first, and evenly from then on.
  bool Picks();

  const double share_;
  std::atomic<uint64_t> hits_ = 0;
};

}  // namespace reckv
