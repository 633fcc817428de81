// A validated HSTU model, as its files hold it. Backends repack what they need.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "base/float16.h"
#include "hstu/weights/files/weights_file.h"
#include "hstu/weights/id_table.h"
#include "hstu/weights/model_config.h"
#include "reckv/status.h"
#include "reckv/types.h"

namespace reckv {

// A borrowed row-major matrix, not necessarily aligned. A vector has one row. One that has rows but
// no data is only in Weights::file.
struct Tensor {
  const std::byte* data = nullptr;
  DType dtype = DType::kFp32;
  int64_t rows = 0;
  int64_t columns = 0;
  uint64_t file_offset = 0;

  // False for an optional tensor that the model lacks.
  bool present() const { return rows > 0; }
  bool only_in_file() const { return present() && data == nullptr; }
  size_t row_bytes() const { return columns * ElementBytes(dtype); }
  size_t size_bytes() const { return rows * row_bytes(); }
  FileRange file_range() const { return {file_offset, size_bytes()}; }
  // Gives `count` rows from `first` on. If they are only in the file, it reads them into `buffer`,
  // and `reader` fails unless they are finite.
  const std::byte* Rows(int64_t first, int64_t count, WeightsFile::Reader& reader,
                        std::byte* buffer) const {
    if (!only_in_file()) return row(first);
    reader.ReadFloats(file_offset + first * row_bytes(), dtype, {buffer, count * row_bytes()});
    return buffer;
  }

  // These need the data.
  const std::byte* row(int64_t index) const { return data + index * row_bytes(); }
  std::span<const std::byte> bytes() const { return {data, size_bytes()}; }
  float at(int64_t row_index, int64_t column) const {
    return LoadElement(dtype, row(row_index), column);
  }
  // Gives all elements, row after row. An absent tensor has none.
  std::vector<float> Floats() const {
    std::vector<float> values(rows * columns);
    for (size_t i = 0; i < values.size(); ++i) values[i] = LoadElement(dtype, data, i);
    return values;
  }
  std::vector<float> FloatsOr(size_t count, float if_absent) const {
    return present() ? Floats() : std::vector<float>(count, if_absent);
  }
};

// A linear layer ([out, in] and [out]), or the scale and shift of a layer norm.
struct Affine {
  Tensor weight;
  Tensor bias;
};

// The order of the four quarters of a uvqk layer.
enum class Quarter : uint8_t { kU, kV, kQ, kK };

struct LayerWeights {
  // Gives the rows of `uvqk` that make one quarter. It needs their data.
  Affine Part(Quarter quarter) const {
    const int64_t width = uvqk.weight.rows / 4;
    const int64_t first = static_cast<int64_t>(quarter) * width;
    Affine part = uvqk;
    part.weight.data = uvqk.weight.row(first);
    part.weight.rows = width;
    if (!part.bias.present()) return part;
    part.bias.data += first * ElementBytes(part.bias.dtype);
    part.bias.columns = width;
    return part;
  }

  Affine input_norm;  // May be absent: the norm then neither scales nor shifts.
  Affine uvqk;
  Affine output_norm;
  Tensor proj;
  // Format 1 has none of these. The tables have a row for each head, or one for all.
  Tensor proj_bias = {};
  Tensor position_bias = {};  // By distance; the last column serves any beyond.
  Tensor time_bias = {};      // By bucket.
};

// WeightsFile::Checked, for weights that may have no file.
inline Status ReadWeights(WeightsFile* file, absl::FunctionRef<void(WeightsFile::Reader&)> reads) {
  if (file != nullptr) return file->Checked(reads);
  WeightsFile::Reader unused;
  reads(unused);
  return {};
}

struct Weights {
  ModelConfig config;
  std::vector<Tensor> embeddings;  // The context tables, the item table, then any action table.
  std::vector<IdTable> id_tables;  // One for each of `embeddings`.
  Tensor positions;
  std::vector<LayerWeights> layers;
  Tensor ages;  // By the bucket of the time from an event to its request.
  std::vector<Affine> head;
  Affine catalogue;                     // Of a retrieval model: a row for each of the item table's.
  std::shared_ptr<const void> storage;  // Keeps the tensors' data alive.
  // These two are null unless the weights come from a file.
  std::shared_ptr<const void> linear_storage;  // Holds uvqk, proj and the catalogue's matrix.
  std::shared_ptr<WeightsFile> file;

  const IdTable& item_ids() const { return id_tables[config.context_tables.size()]; }

  // Fails if the file has other weights now, or is gone while rows are still read from it.
  Status CheckFile() const { return file != nullptr ? file->Check() : Status(); }

  // Leaves the layers' matrices only in the file, if there is one. Call it once every backend has
  // its own copy.
  void ReleaseLinears() {
    if (file == nullptr) return;
    for (LayerWeights& layer : layers) layer.uvqk.weight.data = layer.proj.data = nullptr;
    catalogue.weight.data = nullptr;
    linear_storage = nullptr;
  }
};

}  // namespace reckv
