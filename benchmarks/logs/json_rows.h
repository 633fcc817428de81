// A log in JSON Lines, as rows of cells.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/json.h"
#include "reckv/status.h"

namespace reckv::bench {

// A key's path, such as "user.id", names a column. A list becomes one cell that SplitListCell
// reads, and a list of objects one such cell for each of their keys. The elements of a list within
// a list get parentheses.
class JsonRows {
 public:
  static constexpr size_t kMaxColumns = 4096;
  static constexpr size_t kMaxDepth = 32;

  // Until Freeze, a new key adds a column. After it, such a key is passed over.
  Status Split(std::string_view line);
  void Freeze() { frozen_ = true; }

  const std::vector<std::string>& header() const { return header_; }
  // One for each column, valid until the next Split.
  const std::vector<std::string>& cells() const { return cells_; }

 private:
  // `lists` counts the lists that enclose `value`. Returns whether it held any single value.
  bool AddValue(JsonValue value, int lists);
  void AddToCell(const std::string& text, int lists);

  std::vector<std::string> header_;
  absl::flat_hash_map<std::string, size_t> columns_;
  std::vector<std::string> cells_;
  std::string path_;  // The column of the value that is being added.
  bool frozen_ = false;
};

}  // namespace reckv::bench
