#include "hstu/weights/row_digests.h"

#include <bit>
#include <vector>

#include "base/hash.h"

namespace reckv {
namespace {

// Hashes a row in the first of bf16, fp16 and fp32 that holds all its values. Most rows show within
// their first elements that no narrower type does.
class RowHasher {
 public:
  explicit RowHasher(const Tensor& tensor)
      : dtype_(tensor.dtype), narrow_(tensor.columns), zeros_(HashNarrow(DType::kBf16)) {}

  uint64_t operator()(std::span<const std::byte> row) { return Hash(row) ^ zeros_; }

 private:
  uint64_t Hash(std::span<const std::byte> row) {
    if (dtype_ == DType::kFp32) {
      if (TruncateToBf16(row.data())) return HashNarrow(DType::kBf16);
      if (Convert(row.data(), DType::kFp16)) return HashNarrow(DType::kFp16);
    }
    if (dtype_ == DType::kFp16 && Convert(row.data(), DType::kBf16))
      return HashNarrow(DType::kBf16);
    return Hash64(row, static_cast<uint64_t>(dtype_));
  }

  uint64_t HashNarrow(DType dtype) const {
    return Hash64(std::as_bytes(std::span(narrow_)), static_cast<uint64_t>(dtype));
  }

  // Puts the row into `narrow_`, if that loses nothing.
  bool Convert(const std::byte* row, DType to) {
    auto* const narrow = reinterpret_cast<std::byte*>(narrow_.data());
    for (size_t i = 0; i < narrow_.size(); ++i) {
      const float value = LoadElement(dtype_, row, i);
      StoreElement(to, value, narrow, i);
      if (LoadElement(to, narrow, i) != value) return false;
    }
    return true;
  }

  // This is Convert for whole tables that were trained in bf16 and saved in fp32. It vectorises.
  bool TruncateToBf16(const std::byte* row) {
    const auto bits = [row](size_t i) {
      return std::bit_cast<uint32_t>(LoadElement(DType::kFp32, row, i));
    };
    auto lost = static_cast<uint16_t>(bits(0));
    if (lost != 0) return false;
    const std::span narrow(narrow_);
    for (size_t i = 0; i < narrow.size(); ++i) {
      const uint32_t word = bits(i);
      lost |= static_cast<uint16_t>(word);
      narrow[i] = static_cast<uint16_t>(word >> 16);
    }
    return lost == 0;
  }

  const DType dtype_;
  std::vector<uint16_t> narrow_;
  const uint64_t zeros_;  // The hash of a row of zeros, which `narrow_` holds at first.
};

}  // namespace

void DigestRows(const Tensor& tensor, std::span<uint64_t> digests) {
  RowHasher hasher(tensor);
  for (int64_t row = 0; row < tensor.rows; ++row)
    digests[row] = hasher({tensor.row(row), tensor.row_bytes()});
}

Status DigestTable(const Weights& weights, const Tensor& table, std::span<uint64_t> digests) {
  if (!table.only_in_file()) {
    DigestRows(table, digests);
    return {};
  }
  RowHasher hasher(table);
  const size_t row_bytes = table.row_bytes();
  auto next = digests.begin();
  std::vector<std::byte> cut_row;  // The start of a row that the previous piece ended in.
  return weights.file->Scan(table.file_range(), [&](std::span<const std::byte> piece) {
    if (!cut_row.empty()) {
      const auto rest = piece.first(row_bytes - cut_row.size());
      cut_row.insert(cut_row.end(), rest.begin(), rest.end());
      *next++ = hasher(cut_row);
      piece = piece.subspan(rest.size());
    }
    for (; piece.size() >= row_bytes; piece = piece.subspan(row_bytes))
      *next++ = hasher(piece.first(row_bytes));
    cut_row.assign(piece.begin(), piece.end());
  });
}

}  // namespace reckv
