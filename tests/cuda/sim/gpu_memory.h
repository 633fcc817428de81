#pragma once

#include <cstddef>
#include <map>

namespace reckv::sim {

// A NaN in every floating type, and -1 as an index.
inline constexpr std::byte kPoison{0xFF};
// Poison after every allocation, to catch what runs over its end.
inline constexpr size_t kGuardBytes = 1024;

bool IsPoison(const std::byte* data, size_t bytes);

// Aborts with `complaint` unless `holds`.
[[noreturn]] void Violation(const char* complaint);
inline void Require(bool holds, const char* complaint) {
  if (!holds) Violation(complaint);
}

// One GPU's memory. Its pages are inaccessible except while the simulator has opened them, so host
// code that follows a device pointer, or a kernel that follows another GPU's, takes a segfault.
class GpuMemory {
 public:
  explicit GpuMemory(size_t capacity);
  ~GpuMemory();
  GpuMemory(const GpuMemory&) = delete;
  GpuMemory& operator=(const GpuMemory&) = delete;

  // Poisoned and aligned to 256 bytes, or null if there is no room.
  void* Allocate(size_t bytes);
  // False unless an allocation starts at `memory`.
  bool Free(void* memory);
  size_t free_bytes() const;

  // Whether the address is this GPU's, allocated or not.
  bool Contains(const void* address) const;
  // Whether the range lies within one allocation.
  bool Holds(const void* address, size_t bytes) const;

  void Open();
  void Close();

 private:
  size_t Offset(const void* address) const;

  const size_t capacity_;
  std::byte* const base_;
  std::map<size_t, size_t> allocations_;  // Offset to size.
  size_t high_water_ = 0;
  bool open_ = false;
};

}  // namespace reckv::sim
