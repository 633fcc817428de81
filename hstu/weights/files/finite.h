// Finds the NaNs and infinities in a weights file, and says where they are.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "hstu/weights/files/file_progress.h"
#include "reckv/types.h"

namespace reckv {

struct NonFinite {
  uint64_t file_offset = 0;
  float value = 0;
};

// The first such element of `bytes`, which were read from `file_offset` and need not be aligned.
std::optional<NonFinite> FindNonFinite(DType dtype, std::span<const std::byte> bytes,
                                       uint64_t file_offset);

// Where a tensor of floats lies in its file.
struct FloatRange {
  // The text of the error for one of this tensor's elements.
  std::string Describe(const NonFinite& element) const;

  std::string name;
  DType dtype = DType::kFp32;
  int64_t columns = 0;
  FileRange range;
};

}  // namespace reckv
