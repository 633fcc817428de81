// Tells the zeros that an abandoned download leaves in a file from a model's own.
#pragma once

#include <span>
#include <string>

#include "hstu/weights/weights.h"

namespace reckv {

struct NamedTensor {
  std::string name;
  Tensor* tensor;
};

// A model's own zeros are biases, whole rows, whole columns or scattered elements. A gap pays no
// heed to rows, so this refuses:
// - A long run of zeros that starts or ends within a row, in columns where the rows beside it have
//   no zero.
// - A run of zeros that has data right up to both its edges, where those are round offsets in the
//   file.
// - A matrix, other than an embedding table, that the file system says was never written, whole or
//   from some point to the file's end.
// - Zeros at the file's end that cover several such matrices.
//
// `tensors` are in the file's order. Of a table that is only in the file, few rows are read.
Status CheckNoGaps(WeightsFile& file, std::span<const NamedTensor> tensors);

}  // namespace reckv
