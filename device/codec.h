// The forms of a block below the gpu tier. They are stored, so they are part of the SSD format.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/units.h"
#include "reckv/options.h"
#include "reckv/types.h"

namespace reckv {

constexpr bool StoresInputs(OffloadCodec codec) { return codec >= OffloadCodec::kInputs; }

// How a codec rounds what it stores: kNone, kInt8 or kInt4.
constexpr OffloadCodec RoundingOf(OffloadCodec codec) {
  if (codec == OffloadCodec::kInputsInt8) return OffloadCodec::kInt8;
  if (codec == OffloadCodec::kInputsInt4) return OffloadCodec::kInt4;
  return codec == OffloadCodec::kInputs ? OffloadCodec::kNone : codec;
}

// The head_dim values of one token, one head, and K or V. The value of a code is
// offset + code * scale. SiLU's outputs are skewed, so a scale alone would waste half the codes.
// No code stands for a NaN or an infinity. A row that holds one, or whose spread no float holds,
// gets a scale that is not finite, and comes back as all NaN.
struct RowRange {
  uint16_t scale;   // bf16, rounded up so that the codes reach the row's maximum.
  uint16_t offset;  // bf16, the row's minimum rounded down.
};

// A range is rounded outward, and so may pass this limit, at which decoding to fp16 stops.
inline constexpr float kLargestFp16 = 65504;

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

// One token's input to one layer, under an inputs codec. kInputs stores the normed row as the
// linear takes it: for int16, its pairs and then its unit as a float. The others store the row
// before the norm, as an EncodedLayer of that one row.
inline size_t InputRowBytes(OffloadCodec codec, const KvLayout& layout) {
  const size_t width = layout.inputs.width;
  size_t bytes = width * ElementBytes(layout.dtype);
  if (codec != OffloadCodec::kInputs) {
    bytes = EncodedLayer{RoundingOf(codec), 1, layout.inputs.width}.bytes();
  } else if (layout.inputs.type == LayerInputs::Type::kFp32) {
    bytes = width * sizeof(float);
  } else if (layout.inputs.type == LayerInputs::Type::kInt16) {
    bytes = width * sizeof(int16_t) + sizeof(float);
  }
  return RoundUp<size_t>(bytes, 4);
}

}  // namespace reckv
