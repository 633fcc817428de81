// Says which of one model's cached blocks another would keep, as `reckv inspect OLD NEW` does.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "reckv/options.h"
#include "reckv/status.h"

namespace reckv {

// Counts the ids of an embedding table. A history loses its blocks from its first id on that is
// changed or removed, or that it held before it was added.
struct TableDiff {
  static constexpr size_t kMaxExamples = 5;

  std::string name;   // In the new model.
  int64_t kept = 0;   // Their rows have the same values.
  int64_t moved = 0;  // These are among the kept, and are in another row.
  int64_t changed = 0;
  int64_t added = 0;
  int64_t removed = 0;
  std::vector<int64_t> changed_examples = {};  // The first ids that changed.
};

struct ModelDiff {
  // The tensors and the keys of config.json that differ, and that every block depends on. The name
  // "arithmetic" means that int16 passes its proof for only one of the models. Unless this is
  // empty, no block is kept.
  std::vector<std::string> trunk;
  // The keys that differ and that choose or order a history's events. A history loses its blocks
  // from the first event that they treat differently.
  std::vector<std::string> history;
  // One for each table of the new model, unless the models have different numbers of tables.
  std::vector<TableDiff> tables;
};

// Reads both folders whole, as if no model_version were set. Of `options` it uses only cpu_math and
// threads. It takes the memory of both models on the CPU, without their large tables.
Result<ModelDiff> DiffModels(const std::filesystem::path& old_folder,
                             const std::filesystem::path& new_folder, const Options& options = {});

}  // namespace reckv
