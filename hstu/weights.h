// A validated HSTU model in host memory, as its files hold it. Backends repack what they need.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/float16.h"
#include "hstu/id_table.h"
#include "hstu/mapped_file.h"
#include "reckv/kv_cache.h"

namespace reckv {

enum class Activation : uint8_t { kRelu, kGelu };

// The keys of config.json; docs/model.md explains them.
struct ModelConfig {
  DType dtype = DType::kBf16;  // Of K and V.
  int hidden_size = 0;
  int num_layers = 0;
  int num_heads = 0;
  int head_dim = 0;
  float layernorm_epsilon = 0;
  bool residual = true;
  float scaling_seqlen = 0;
  int max_seq_len = 0;
  int position_buckets = 0;
  std::vector<int> head_sizes;
  Activation head_activation = Activation::kRelu;
  std::string item_table;
  std::optional<std::string> action_table;
  std::vector<std::string> context_tables;
  std::vector<double> action_values;

  int attention_width() const { return num_heads * head_dim; }
  // The names of the tables, in the order of Weights::embeddings.
  std::vector<std::string> tables() const {
    std::vector<std::string> names = context_tables;
    names.push_back(item_table);
    if (action_table) names.push_back(*action_table);
    return names;
  }
};

// A borrowed row-major matrix, not necessarily aligned. A vector has one row.
struct Tensor {
  const std::byte* data = nullptr;  // Null for an optional tensor that the model lacks.
  DType dtype = DType::kFp32;
  int64_t rows = 0;
  int64_t columns = 0;

  bool present() const { return data != nullptr; }
  size_t row_bytes() const { return columns * ElementBytes(dtype); }
  const std::byte* row(int64_t index) const { return data + index * row_bytes(); }
  std::span<const std::byte> bytes() const { return {data, rows * row_bytes()}; }
  float at(int64_t row_index, int64_t column) const {
    return LoadElement(dtype, row(row_index), column);
  }
};

// A linear layer ([out, in] and [out]), or the scale and shift of a layer norm.
struct Affine {
  Tensor weight;
  Tensor bias;
};

struct LayerWeights {
  Affine input_norm;  // May be absent: the norm then neither scales nor shifts.
  Affine uvqk;
  Affine output_norm;
  Tensor proj;
};

struct Weights {
  ModelConfig config;
  std::vector<Tensor> embeddings;  // The context tables, the item table, then any action table.
  std::vector<IdTable> id_tables;  // One for each of `embeddings`.
  Tensor positions;
  std::vector<LayerWeights> layers;
  std::vector<Affine> head;
  std::shared_ptr<const void> storage;  // Keeps every tensor's bytes alive.
  const MappedFile* file = nullptr;     // The storage, if it is a file.

  // Says that a backend has its own copy of `tensor`, which therefore need not stay resident.
  void Release(const Tensor& tensor) const {
    if (file != nullptr) file->Release(tensor.bytes());
  }
};

}  // namespace reckv
