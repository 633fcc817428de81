#include "hstu/weights/files/finite.h"

#include <cmath>
#include <cstring>

#include "absl/strings/str_format.h"
#include "base/float16.h"

namespace reckv {
namespace {

// Adding one to an exponent carries into the sign bit only if the exponent is all ones. So a word
// of elements takes three operations and no branch, and the loop vectorises.
bool WordsAreFinite(DType dtype, const std::byte* data, size_t words) {
  const uint64_t exponents = dtype == DType::kFp32   ? 0x7F800000'7F800000
                             : dtype == DType::kBf16 ? 0x7F80'7F80'7F80'7F80
                                                     : 0x7C00'7C00'7C00'7C00;
  const uint64_t ones = exponents & ~(exponents << 1);
  uint64_t sums = 0;
  for (size_t index = 0; index < words; ++index) {
    uint64_t word = 0;
    std::memcpy(&word, data + index * sizeof(word), sizeof(word));
    sums |= (word & exponents) + ones;
  }
  return (sums & (exponents + ones)) == 0;
}

}  // namespace

std::optional<NonFinite> FindNonFinite(DType dtype, std::span<const std::byte> bytes,
                                       uint64_t file_offset) {
  const size_t words = bytes.size() / sizeof(uint64_t);
  size_t at = WordsAreFinite(dtype, bytes.data(), words) ? words * sizeof(uint64_t) : 0;
  for (; at < bytes.size(); at += ElementBytes(dtype)) {
    const float value = LoadElement(dtype, &bytes[at], 0);
    if (!std::isfinite(value)) return NonFinite{file_offset + at, value};
  }
  return std::nullopt;
}

std::string FloatRange::Describe(const NonFinite& element) const {
  const uint64_t index = (element.file_offset - range.offset) / ElementBytes(dtype);
  const bool one_row = range.size_bytes == columns * ElementBytes(dtype);
  return absl::StrFormat(
      "tensor %s is not finite: it has %s at %s; export a checkpoint whose weights are finite%s",
      name, std::isnan(element.value) ? "NaN" : absl::StrFormat("%f", element.value),
      one_row ? absl::StrFormat("index %d", index)
              : absl::StrFormat("row %d, column %d", index / columns, index % columns),
      dtype == DType::kFp16 ? ", as BF16 or F32 if they exceed 65504" : "");
}

}  // namespace reckv
