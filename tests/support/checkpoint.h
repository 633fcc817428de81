// A small model folder's contents, as its trainer sees them: names and plain numbers.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/float16.h"
#include "tests/support/temp_folder.h"

namespace reckv {

struct Checkpoint {
  struct Matrix {
    int64_t columns() const { return shape.back(); }
    int64_t rows() const { return std::ssize(values) / columns(); }

    std::vector<int64_t> shape;
    std::vector<float> values;
    DType dtype = DType::kFp32;
  };

  static std::string TableTensor(const std::string& table) {
    return "embeddings." + table + ".weight";
  }

  // Gives the row of an id, or -1.
  int64_t RowOf(const std::string& table, int64_t id) const {
    if (!ids.contains(table)) return id < tensors.at(TableTensor(table)).rows() ? id : -1;
    const auto found = std::ranges::find(ids.at(table), id);
    return found == ids.at(table).end() ? -1 : found - ids.at(table).begin();
  }

  std::vector<float> Embedding(const std::string& table, int64_t id) const {
    const Matrix& matrix = tensors.at(TableTensor(table));
    const int64_t row = RowOf(table, id);
    if (row < 0) return std::vector<float>(matrix.columns());
    const auto first = matrix.values.begin() + row * matrix.columns();
    return {first, first + matrix.columns()};
  }

  std::string ConfigText() const {
    std::vector<std::string> entries;
    for (const auto& [key, value] : config)
      entries.push_back(absl::StrCat("\"", key, "\":", value));
    return "{" + absl::StrJoin(entries, ",") + "}";
  }

  void Save(const TempFolder& folder) const {
    folder.Write("config.json", ConfigText());
    std::vector<std::string> entries;
    std::string data;
    const auto add = [&](const std::string& name, const char* type,
                         const std::vector<int64_t>& shape, size_t bytes) {
      const size_t offset = data.size();
      entries.push_back(absl::StrCat("\"", name, R"(":{"dtype":")", type, R"(","shape":[)",
                                     absl::StrJoin(shape, ","), R"(],"data_offsets":[)", offset,
                                     ",", offset + bytes, "]}"));
      data.resize(offset + bytes);
      return reinterpret_cast<std::byte*>(&data[offset]);
    };
    for (const auto& [name, matrix] : tensors) {
      const char* const type = std::array{"BF16", "F16", "F32"}[static_cast<size_t>(matrix.dtype)];
      std::byte* const place =
          add(name, type, matrix.shape, matrix.values.size() * ElementBytes(matrix.dtype));
      for (size_t i = 0; i < matrix.values.size(); ++i)
        StoreElement(matrix.dtype, matrix.values[i], place, i);
    }
    for (const auto& [table, listed] : ids) {
      const size_t bytes = listed.size() * sizeof(int64_t);
      std::memcpy(add("embeddings." + table + ".ids", "I64", {std::ssize(listed)}, bytes),
                  listed.data(), bytes);
    }
    const std::string header = "{" + absl::StrJoin(entries, ",") + "}";
    const uint64_t length = header.size();
    folder.Write(
        "model.safetensors",
        std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header + data);
  }

  std::map<std::string, std::string> config;  // Each value is JSON.
  std::map<std::string, Matrix> tensors;
  std::map<std::string, std::vector<int64_t>> ids;  // By table, for those that list them.
};

}  // namespace reckv
