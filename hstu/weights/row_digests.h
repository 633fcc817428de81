// A 64-bit digest of each row of a tensor. Stored blocks are keyed by these, so a change in how
// they are computed empties every SSD tier.
#pragma once

#include <cstdint>
#include <span>

#include "hstu/weights/weights.h"

namespace reckv {

// The digest of a row of zeros, at any width. An id that its table does not list has it too.
inline constexpr uint64_t kZeroRowDigest = 0;

// Fills `digests`, which has room for each row. A digest follows from the row's values, and not
// from the type that holds them, since the kernels widen every type exactly.
void DigestRows(const Tensor& tensor, std::span<uint64_t> digests);

// Does the same for a table that may be only in the file. Such a table is read once, with
// WeightsFile::Scan.
Status DigestTable(const Weights& weights, const Tensor& table, std::span<uint64_t> digests);

}  // namespace reckv
