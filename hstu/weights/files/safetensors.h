// The safetensors format: 8 bytes of header length, a JSON header, then the tensors' bytes.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "hstu/weights/files/weights_file.h"
#include "reckv/status.h"
#include "reckv/types.h"

namespace reckv {

struct StoredTensor {
  // Empty unless `dtype` is BF16, F16 or F32.
  std::optional<DType> FloatType() const;

  std::string dtype;  // As the file spells it, such as "BF16".
  std::vector<int64_t> shape;
  FileRange range;  // Inside the file, and shared with no other tensor.
};

using StoredTensors = std::map<std::string, StoredTensor>;

// Reads only the header. For BF16, F16, F32 and I64 tensors, `range` fits the shape exactly.
Result<StoredTensors> ReadSafetensors(WeightsFile& file);

}  // namespace reckv
