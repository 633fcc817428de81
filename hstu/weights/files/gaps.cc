#include "hstu/weights/files/gaps.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <utility>
#include <vector>

#include "base/status.h"
#include "base/units.h"

namespace reckv {
namespace {

// A shorter run of zeros is a gap only at the file's end.
constexpr size_t kMinGapBytes = 4 * kKiB;
// Downloaders cut a file at multiples of this size, where a model's zeros hardly ever start and
// end.
constexpr size_t kChunkBytes = 64 * kKiB;
// A table that is only in the file is sampled at so many rows, and around so many holes.
constexpr int64_t kFileSamples = 64;
// The zeros of a torn row are compared with a patch of the rows beside it, at most this high and
// wide. A pruned matrix passes for a torn one less than once in a million runs of zero rows.
constexpr int64_t kPatchSide = 16;
constexpr int64_t kMinPatchElements = 64;

enum Direction : int8_t { kBackward = -1, kForward = 1 };

bool IsNonzero(std::byte byte) { return byte != std::byte{0}; }

size_t LeadingZeros(std::span<const std::byte> bytes) {
  return std::find_if(bytes.begin(), bytes.end(), IsNonzero) - bytes.begin();
}

size_t TrailingZeros(std::span<const std::byte> bytes) {
  return std::find_if(bytes.rbegin(), bytes.rend(), IsNonzero) - bytes.rbegin();
}

// Most rows of a table may be zero, and memcmp passes over them faster than a loop.
bool AllZero(std::span<const std::byte> bytes) {
  return bytes.empty() || (!IsNonzero(bytes[0]) &&
                           std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0);
}

// Vectors and the layers' bias tables may have zeros anywhere.
bool IsMatrix(const NamedTensor& named) {
  return named.name.ends_with(".weight") && named.tensor->rows > 1;
}

// Looks in one matrix for a row that the edge of a gap has torn.
class TearFinder {
 public:
  TearFinder(const WeightsFile& file, WeightsFile::Reader& reader, const Tensor& matrix)
      : file_(file), reader_(reader), matrix_(matrix) {}

  std::optional<int64_t> Find() {
    const int64_t last = matrix_.rows - 1;
    if (IsTorn(0, kBackward)) return 0;
    int64_t before = 0;
    for (const int64_t sample : Samples()) {
      int64_t zero = std::exchange(before, sample);
      int64_t other = sample;
      const bool gap_ends = AllZero(Row(zero));
      if (gap_ends == AllZero(Row(other))) continue;
      if (!gap_ends) std::swap(zero, other);
      while (std::abs(zero - other) > 1) {
        const int64_t middle = (zero + other) / 2;
        (AllZero(Row(middle)) ? zero : other) = middle;
      }
      if (IsTorn(other, gap_ends ? kBackward : kForward)) return other;
    }
    return IsTorn(last, kForward) ? std::optional(last) : std::nullopt;
  }

 private:
  // The rows to be tested for zeros, in order and up to the last.
  std::vector<int64_t> Samples() const {
    const size_t row_bytes = matrix_.row_bytes();
    const int64_t stride = std::max<int64_t>(
        matrix_.only_in_file() ? matrix_.rows / kFileSamples : kMinGapBytes / 2 / row_bytes, 1);
    std::vector<int64_t> rows = {matrix_.rows - 1};
    for (int64_t row = stride; row < matrix_.rows; row += stride) rows.push_back(row);
    if (matrix_.only_in_file()) {
      const FileRange whole = matrix_.file_range();
      uint64_t data = whole.offset;
      for (const FileRange& hole : FindHoles(file_.fd(), whole, kFileSamples)) {
        for (const uint64_t middle : {(data + hole.offset) / 2, (hole.offset + hole.end()) / 2})
          rows.push_back(static_cast<int64_t>((middle - whole.offset) / row_bytes));
        data = hole.end();
      }
    }
    std::ranges::sort(rows);
    return rows;
  }

  // Whether a gap begins within `row`, and goes on from there in `direction`.
  bool IsTorn(int64_t row, Direction direction) {
    const bool forward = direction == kForward;
    const size_t element_bytes = ElementBytes(matrix_.dtype);
    const std::span<const std::byte> bytes = Row(row);
    const auto zeros = static_cast<int64_t>((forward ? TrailingZeros(bytes) : LeadingZeros(bytes)) /
                                            element_bytes);
    const int64_t width = std::min(zeros, kPatchSide);
    const int64_t height = std::min(forward ? row : matrix_.rows - 1 - row, kPatchSide);
    if (zeros == matrix_.columns || width * height < kMinPatchElements) return false;

    const int64_t first_column = forward ? matrix_.columns - zeros : zeros - width;
    for (int64_t distance = 1; distance <= height; ++distance) {
      const std::byte* const beside = Row(row - direction * distance).data();
      for (int64_t column = first_column; column < first_column + width; ++column) {
        if (LoadElement(matrix_.dtype, beside, column) == 0) return false;
      }
    }
    const uint64_t edge = matrix_.file_offset + (row + forward) * matrix_.row_bytes();
    const size_t size = std::min<size_t>(forward ? file_.size_bytes() - edge : edge, kMinGapBytes);
    return AllZero(Read(forward ? edge : edge - size, size));
  }

  // The bytes that these two return last until the next call of either.
  std::span<const std::byte> Row(int64_t row) {
    const size_t size = matrix_.row_bytes();
    return matrix_.only_in_file() ? Read(matrix_.file_offset + row * size, size)
                                  : std::span(matrix_.row(row), size);
  }
  std::span<const std::byte> Read(uint64_t offset, size_t size) {
    buffer_.resize(size);
    reader_.Read(offset, buffer_);
    return buffer_;
  }

  const WeightsFile& file_;
  WeightsFile::Reader& reader_;
  const Tensor& matrix_;
  std::vector<std::byte> buffer_;
};

Status NeverWritten(const NamedTensor& matrix, uint64_t offset) {
  return InvalidArgument(
      "is only partly written: its file system has no data for tensor %s from row %d; finish the "
      "download, or if those zeros are meant, copy it with `cp --sparse=never`",
      matrix.name, (offset - matrix.tensor->file_offset) / matrix.tensor->row_bytes());
}

Status CheckNoTears(WeightsFile& file, const NamedTensor& matrix) {
  std::optional<int64_t> torn;
  RECKV_RETURN_IF_ERROR(file.Checked([&](WeightsFile::Reader& reader) {
    torn = TearFinder(file, reader, *matrix.tensor).Find();
  }));
  if (!torn) return {};
  return InvalidArgument(
      "is only partly written: a run of zeros cuts through row %d of tensor %s; finish the "
      "download, or copy the file again",
      *torn, matrix.name);
}

// The runs of whole chunks that are zero in a matrix in memory, and otherwise its first holes.
std::vector<FileRange> FindZeroChunks(const WeightsFile& file, const Tensor& matrix) {
  const FileRange whole = matrix.file_range();
  if (matrix.only_in_file()) return FindHoles(file.fd(), whole, kFileSamples);
  std::vector<FileRange> runs;
  for (uint64_t at = RoundUp(whole.offset, kChunkBytes); at + kChunkBytes <= whole.end();
       at += kChunkBytes) {
    if (!AllZero(matrix.bytes().subspan(at - whole.offset, kChunkBytes))) continue;
    if (runs.empty() || runs.back().end() != at) runs.push_back({at, 0});
    runs.back().size_bytes += kChunkBytes;
  }
  return runs;
}

// A missing chunk tears no row if the header happens to be a whole number of rows long.
Status CheckNoChunkIsMissing(WeightsFile& file, const NamedTensor& matrix) {
  const FileRange whole = matrix.tensor->file_range();
  for (const FileRange& hole : FindZeroChunks(file, *matrix.tensor)) {
    if (hole.offset % kChunkBytes != 0 || hole.end() % kChunkBytes != 0 ||
        hole.offset == whole.offset || hole.end() == whole.end()) {
      continue;
    }
    std::array<std::byte, sizeof(float)> before{};
    std::array<std::byte, sizeof(float)> after{};
    RECKV_RETURN_IF_ERROR(file.Checked([&](WeightsFile::Reader& reader) {
      reader.Read(hole.offset - before.size(), before);
      reader.Read(hole.end(), after);
    }));
    if (AllZero(before) || AllZero(after)) continue;
    return InvalidArgument(
        "is only partly written: %d KiB are missing in tensor %s from row %d; finish the download, "
        "or copy the file again",
        hole.size_bytes / kKiB, matrix.name,
        (hole.offset - whole.offset) / matrix.tensor->row_bytes());
  }
  return {};
}

Status CheckMatricesWereWritten(const WeightsFile& file, std::span<const NamedTensor> tensors) {
  bool only_zeros_follow = true;
  int zero_matrices_at_end = 0;
  for (size_t index = tensors.size(); index-- > 0;) {
    const auto& [name, tensor] = tensors[index];
    if (tensor->only_in_file()) continue;
    const std::span<const std::byte> bytes = tensor->bytes();
    const size_t zeros = TrailingZeros(bytes);
    const bool all_zero = zeros == bytes.size();
    if (IsMatrix(tensors[index]) && !name.starts_with("embeddings.")) {
      const FileRange range = {tensor->file_offset + bytes.size() - zeros, zeros};
      if ((all_zero || only_zeros_follow) && HasUnwrittenPart(file.fd(), range))
        return NeverWritten(tensors[index], range.offset);
      zero_matrices_at_end += all_zero && only_zeros_follow;
    }
    if (all_zero || !std::exchange(only_zeros_follow, false) || zero_matrices_at_end < 2) continue;
    return InvalidArgument(
        "is only partly written: after tensor %s it holds nothing but zeros; finish the download, "
        "or copy the file again",
        name);
  }
  return {};
}

}  // namespace

Status CheckNoGaps(WeightsFile& file, std::span<const NamedTensor> tensors) {
  for (const NamedTensor& named : tensors) {
    if (!IsMatrix(named)) continue;
    RECKV_RETURN_IF_ERROR(CheckNoTears(file, named));
    RECKV_RETURN_IF_ERROR(CheckNoChunkIsMissing(file, named));
  }
  return CheckMatricesWereWritten(file, tensors);
}

}  // namespace reckv
