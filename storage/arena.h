#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <utility>

#include "reckv/status.h"

namespace reckv {

// Zeroed anonymous memory, page-aligned, and backed by huge pages where the kernel grants them.
// It is touched when mapped, so that no request pays for a page fault.
class Arena {
 public:
  // Is given the memory before it is touched, which is when its pages can still be placed.
  using Prepare = std::function<void(std::span<std::byte>)>;

  // Fails with kResourceExhausted, before touching anything, if the memory is not there.
  static Result<Arena> Map(size_t size_bytes, const Prepare& prepare = nullptr);
  // The same, for memory that holds blocks. It is left out of core dumps, which Forget cannot
  // reach. A forked child finds zeros here: a fork would otherwise copy pinned pages at once, and
  // each of the others as soon as the parent wrote to it.
  static Result<Arena> MapForBlocks(size_t size_bytes, const Prepare& prepare = nullptr);
  // The same, but its pages are left to be touched as they are used.
  static Result<Arena> MapUntouched(size_t size_bytes);

  Arena() = default;
  Arena(Arena&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  Arena& operator=(Arena&& other) noexcept {
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Arena();

  std::byte* data() const { return bytes_.data(); }
  size_t size() const { return bytes_.size(); }
  std::span<std::byte> bytes() const { return bytes_; }
  template <typename T>
  std::span<T> array() const {
    return {reinterpret_cast<T*>(data()), size() / sizeof(T)};
  }

 private:
  explicit Arena(std::span<std::byte> bytes) : bytes_(bytes) {}
  std::span<std::byte> bytes_;
};

}  // namespace reckv
