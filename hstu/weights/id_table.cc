#include "hstu/weights/id_table.h"

#include <cstring>

#include "absl/hash/hash.h"
#include "base/status.h"

namespace reckv {
namespace {

constexpr size_t kSlotsPerRow = 2;
constexpr int64_t kRowsAhead = 32;  // Building the index asks for their slots before it needs them.

}  // namespace

Result<IdTable> IdTable::Listed(std::string name, std::span<const std::byte> ids) {
  IdTable table(std::move(name), static_cast<int64_t>(ids.size() / sizeof(int64_t)));
  table.ids_ = ids;
  RECKV_ASSIGN_OR_RETURN(Arena slots, Arena::Map(table.rows_ * kSlotsPerRow * sizeof(uint32_t)));
  table.slots_ = std::make_shared<const Arena>(std::move(slots));
  for (int64_t row = 0; row < table.rows_; ++row) {
    if (row + kRowsAhead < table.rows_)
      __builtin_prefetch(
          &table.slots_->array<uint32_t>()[table.HomeOf(table.IdOfRow(row + kRowsAhead))]);
    const int64_t id = table.IdOfRow(row);
    uint32_t* const slot = table.FindSlot(id);
    if (*slot != 0) {
      return InvalidArgument("lists id %d twice, in rows %d and %d; give each id one row", id,
                             *slot - 1, row);
    }
    *slot = static_cast<uint32_t>(row + 1);
  }
  return table;
}

int64_t IdTable::IdOfRow(int64_t row) const {
  int64_t id = row;
  if (!ids_.empty()) std::memcpy(&id, ids_.data() + row * sizeof(id), sizeof(id));
  return id;
}

// An id is out of range if it or its distance from the last row is negative. Gathering those signs
// takes no branch, so the loop vectorises.
bool IdTable::AcceptsAll(std::span<const int64_t> ids) const {
  if (!ids_.empty()) return true;
  const uint64_t last_row = rows_ - 1;
  uint64_t signs = 0;
  for (const uint64_t id : ids) signs |= id | (last_row - id);
  return static_cast<int64_t>(signs) >= 0;
}

void IdTable::Prefetch(std::span<const int64_t> ids) const {
  if (ids_.empty()) return;
  const std::span slots = slots_->array<uint32_t>();
  for (const int64_t id : ids) __builtin_prefetch(&slots[HomeOf(id)]);
  for (const int64_t id : ids) {
    for (size_t index = HomeOf(id); index < slots.size() && slots[index] != 0; ++index)
      __builtin_prefetch(&ids_[(slots[index] - 1) * sizeof(id)]);
  }
}

size_t IdTable::HomeOf(int64_t id) const { return absl::HashOf(id) % (rows_ * kSlotsPerRow); }

uint32_t* IdTable::FindSlot(int64_t id) const {
  const std::span slots = slots_->array<uint32_t>();
  size_t index = HomeOf(id);
  while (slots[index] != 0 && IdOfRow(slots[index] - 1) != id) {
    index = index + 1 == slots.size() ? 0 : index + 1;
  }
  return &slots[index];
}

}  // namespace reckv
