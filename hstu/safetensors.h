// The safetensors format: 8 bytes of header length, a JSON header, then the tensors' bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "reckv/status.h"

namespace reckv {

struct StoredTensor {
  std::string dtype;  // As the file spells it, such as "BF16".
  std::vector<int64_t> shape;
  std::span<const std::byte> bytes;  // Inside the file, and shared with no other tensor.
};

using StoredTensors = std::map<std::string, StoredTensor>;

// Touches only the header. For BF16, F16, F32 and I64 tensors, `bytes` fits the shape exactly.
Result<StoredTensors> ParseSafetensors(std::span<const std::byte> file);

}  // namespace reckv
