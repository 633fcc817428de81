// The limit on the memory that all calls hold together. A call reserves before it allocates.
#pragma once

#include <atomic>
#include <cstdint>
#include <utility>

#include "reckv/status.h"

namespace reckv::serving {

// Any thread may use it.
class MemoryBudget {
 public:
  explicit MemoryBudget(uint64_t capacity_bytes) : capacity_bytes_(capacity_bytes) {}

  uint64_t capacity_bytes() const { return capacity_bytes_; }
  uint64_t held_bytes() const { return held_bytes_; }

 private:
  friend class Reservation;
  const uint64_t capacity_bytes_;
  std::atomic<uint64_t> held_bytes_ = 0;
};

// One call's part of a budget, which must outlive it. One thread uses it at a time.
//
// A call must leave a multiple of its own size free, so large calls are refused before small ones.
// Growing fails with kResourceExhausted if there is no room now, and with kInvalidArgument if there
// never will be.
class Reservation {
 public:
  Reservation() = default;  // It cannot grow.
  explicit Reservation(MemoryBudget& budget) : budget_(&budget) {}
  Reservation(Reservation&& other) noexcept { *this = std::move(other); }
  Reservation& operator=(Reservation&& other) noexcept;
  ~Reservation() { ShrinkTo(0); }

  Status Resize(uint64_t bytes);
  // For the start of a body of `body_bytes`. Bodies leave more free, so that those which have
  // arrived find room to be decoded.
  Status ResizeForUpload(uint64_t bytes, uint64_t body_bytes);
  // Does nothing if it holds less.
  void ShrinkTo(uint64_t bytes);

  uint64_t bytes() const { return bytes_; }
  // Whether it has been asked for more than one call can ever have.
  bool too_large() const { return too_large_; }

 private:
  // Leaves `multiple` times `final_bytes` free, but at most `most_free_bytes`.
  Status ResizeLeaving(uint64_t bytes, uint64_t final_bytes, uint64_t multiple,
                       uint64_t most_free_bytes);

  MemoryBudget* budget_ = nullptr;
  uint64_t bytes_ = 0;
  bool too_large_ = false;
};

}  // namespace reckv::serving
