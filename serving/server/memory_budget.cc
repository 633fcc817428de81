#include "serving/server/memory_budget.h"

#include <algorithm>

#include "base/status.h"
#include "base/units.h"

namespace reckv::serving {

Reservation& Reservation::operator=(Reservation&& other) noexcept {
  ShrinkTo(0);
  budget_ = other.budget_;
  bytes_ = std::exchange(other.bytes_, 0);
  too_large_ = std::exchange(other.too_large_, false);
  return *this;
}

Status Reservation::Resize(uint64_t bytes) {
  return ResizeLeaving(bytes, bytes, 8, budget_->capacity_bytes_ / 8);
}

Status Reservation::ResizeForUpload(uint64_t bytes, uint64_t body_bytes) {
  return ResizeLeaving(bytes, std::max(bytes, body_bytes), 64, budget_->capacity_bytes_ / 2);
}

void Reservation::ShrinkTo(uint64_t bytes) {
  if (bytes < bytes_) budget_->held_bytes_ -= std::exchange(bytes_, bytes) - bytes;
}

Status Reservation::ResizeLeaving(uint64_t bytes, uint64_t final_bytes, uint64_t multiple,
                                  uint64_t most_free_bytes) {
  ShrinkTo(bytes);
  if (bytes == bytes_) return {};
  const uint64_t capacity = budget_->capacity_bytes_;
  if (final_bytes > capacity - most_free_bytes) {
    too_large_ = true;
    return InvalidArgument(
        "the call needs %d MiB of memory, and can have at most %d (--call-memory-mb); split it, "
        "ask for fewer items, or use binary tensors",
        DivCeil<uint64_t>(final_bytes, kMiB), (capacity - most_free_bytes) / kMiB);
  }
  const uint64_t limit = capacity - std::min(multiple * final_bytes, most_free_bytes);
  const uint64_t added = bytes - bytes_;
  uint64_t held = budget_->held_bytes_;
  do {
    if (held + added > limit) {
      return ResourceExhausted(
          "shed, since other calls hold %d MiB of memory (--call-memory-mb); try again later",
          DivCeil<uint64_t>(held - bytes_, kMiB));
    }
  } while (!budget_->held_bytes_.compare_exchange_weak(held, held + added));
  bytes_ = bytes;
  return {};
}

}  // namespace reckv::serving
