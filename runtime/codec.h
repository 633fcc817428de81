// The lossy forms of K and V below the gpu tier. They are stored, so they are part of the SSD
// format.
#pragma once

#include <cstddef>
#include <cstdint>

#include "reckv/options.h"

namespace reckv {

// The head_dim values of one token, one head, and K or V. The value of a code is
// offset + code * scale. SiLU's outputs are skewed, so a scale alone would waste half the codes.
struct RowRange {
  uint16_t scale;   // bf16, rounded up so that the codes reach the row's maximum.
  uint16_t offset;  // bf16, the row's minimum rounded down.
};

// One layer of one page, encoded: a RowRange for each row, in the page's order, and then each row's
// codes. int8 has a code in each byte. int4 has code i in the low half of byte i, and code
// i + code_bytes() in its high half.
struct EncodedLayer {
  OffloadCodec codec;
  size_t rows;
  int head_dim;

  constexpr int max_code() const { return codec == OffloadCodec::kInt8 ? 255 : 15; }
  constexpr int code_bytes() const {
    return codec == OffloadCodec::kInt8 ? head_dim : (head_dim + 1) / 2;
  }
  constexpr size_t CodesOffset(size_t row) const {
    return rows * sizeof(RowRange) + row * code_bytes();
  }
  constexpr size_t bytes() const { return CodesOffset(rows); }
};

}  // namespace reckv
