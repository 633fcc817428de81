#include "tests/cuda/sim/gpu_memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "base/units.h"

namespace reckv::sim {
namespace {

size_t Footprint(size_t bytes) { return RoundUp<size_t>(bytes, 256) + kGuardBytes; }

}  // namespace

bool IsPoison(const std::byte* data, size_t bytes) {
  return data[0] == kPoison && std::memcmp(data, data + 1, bytes - 1) == 0;
}

void Violation(const char* complaint) {
  std::fprintf(stderr, "CUDA simulator: %s\n", complaint);
  std::abort();
}

GpuMemory::GpuMemory(size_t capacity)
    : capacity_(capacity),
      base_(static_cast<std::byte*>(
          mmap(nullptr, capacity, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))) {
  Require(base_ != MAP_FAILED, "no address space for a GPU");
  madvise(base_, capacity, MADV_HUGEPAGE);  // Fewer pages to open and close.
}

GpuMemory::~GpuMemory() { munmap(base_, capacity_); }

void* GpuMemory::Allocate(size_t bytes) {
  size_t offset = 0;
  for (const auto& [start, size] : allocations_) {
    if (offset + Footprint(bytes) <= start) break;
    offset = start + Footprint(size);
  }
  const size_t end = offset + Footprint(bytes);
  if (end > capacity_) return nullptr;
  allocations_[offset] = bytes;
  Close();
  high_water_ = std::max(high_water_, std::min(capacity_, RoundUp(end, 2 * kMiB)));
  Open();
  std::fill(base_ + offset, base_ + end, kPoison);
  return base_ + offset;
}

bool GpuMemory::Free(void* memory) {
  const auto allocation = allocations_.find(Offset(memory));
  if (allocation == allocations_.end()) return false;
  const auto [offset, bytes] = *allocation;
  Open();
  Require(IsPoison(base_ + offset + bytes, kGuardBytes), "something wrote past an allocation");
  std::fill_n(base_ + offset, bytes, kPoison);
  allocations_.erase(allocation);
  return true;
}

size_t GpuMemory::free_bytes() const {
  size_t bytes = capacity_;
  for (const auto& [start, size] : allocations_) bytes -= Footprint(size);
  return bytes;
}

size_t GpuMemory::Offset(const void* address) const {
  return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(base_);
}

bool GpuMemory::Contains(const void* address) const { return Offset(address) < capacity_; }

bool GpuMemory::Holds(const void* address, size_t bytes) const {
  auto allocation = allocations_.upper_bound(Offset(address));
  if (!Contains(address) || allocation == allocations_.begin()) return false;
  --allocation;
  return Offset(address) + bytes <= allocation->first + allocation->second;
}

void GpuMemory::Open() {
  if (!open_) Require(mprotect(base_, high_water_, PROT_READ | PROT_WRITE) == 0, "mprotect failed");
  open_ = true;
}

void GpuMemory::Close() {
  if (open_) Require(mprotect(base_, high_water_, PROT_NONE) == 0, "mprotect failed");
  open_ = false;
}

}  // namespace reckv::sim
