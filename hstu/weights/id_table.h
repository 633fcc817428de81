#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "reckv/status.h"
#include "storage/arena.h"

namespace reckv {

// Finds the row of an embedding table that an id names. Copies share one index.
class IdTable {
 public:
  static constexpr int64_t kMaxRows = 4'000'000'000;
  static constexpr int64_t kUnlisted = -1;

  // A table whose ids are its row numbers.
  IdTable(std::string name, int64_t rows) : name_(std::move(name)), rows_(rows) {}

  // A table with one 64-bit id for each row, in any order. `ids` is borrowed and need not be
  // aligned. The index takes 8 bytes a row.
  static Result<IdTable> Listed(std::string name, std::span<const std::byte> ids);

  const std::string& name() const { return name_; }
  int64_t rows() const { return rows_; }
  // The bytes given to Listed, if any.
  std::span<const std::byte> listed_ids() const { return ids_; }

  int64_t IdOfRow(int64_t row) const;
  // A table that lists its ids accepts any id; the others accept their row numbers.
  bool Accepts(int64_t id) const { return !ids_.empty() || (id >= 0 && id < rows_); }
  bool AcceptsAll(std::span<const int64_t> ids) const;
  // The row of an accepted id, or kUnlisted.
  int64_t RowOfId(int64_t id) const { return ids_.empty() ? id : int64_t{*FindSlot(id)} - 1; }
  // Asks memory at once for what RowOfId will read for a few dozen `ids`.
  void Prefetch(std::span<const int64_t> ids) const;

 private:
  size_t HomeOf(int64_t id) const;
  uint32_t* FindSlot(int64_t id) const;

  std::string name_;
  int64_t rows_;
  std::span<const std::byte> ids_;
  // Open addressing. A slot holds a row plus one, and the ids stay where they are: a general hash
  // map would copy them, at three times the memory.
  std::shared_ptr<const Arena> slots_;
};

}  // namespace reckv
