#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string_view>
#include <utility>

#include "reckv/status.h"

namespace reckv {

// Direct I/O needs addresses, offsets and lengths in multiples of this, on any disk.
inline constexpr size_t kSectorBytes = 4096;

// An error of the operating system about `path`. What the user can mend, such as a permission or a
// full disk, is kInvalidArgument and comes with its remedy; the rest is kUnavailable.
Status FileError(std::string_view action, const std::filesystem::path& path, int error);

// An open file or folder, with the blocking calls that opening and inspecting a store need.
// A forked child does not inherit it.
class File {
 public:
  // A file that this creates is readable only by its owner.
  static Result<File> Open(const std::filesystem::path& path, int flags);

  File() = default;
  explicit File(int fd);  // The file takes over this open descriptor.
  File(File&& other) noexcept : fd_(std::exchange(other.fd_, -1)), path_(std::move(other.path_)) {}
  File& operator=(File&& other) noexcept {
    std::swap(fd_, other.fd_);
    std::swap(path_, other.path_);
    return *this;
  }
  ~File();

  bool is_open() const { return fd_ >= 0; }
  int fd() const { return fd_; }
  const std::filesystem::path& path() const { return path_; }

  // 0 for a file that is not open.
  uint64_t Size() const;
  // Whether no byte of the range has ever been written. False where the file system cannot tell.
  bool IsHole(uint64_t offset, uint64_t size_bytes) const;

  // Fills `into`; whatever lies beyond the end of the file reads as zeros.
  Status Read(uint64_t offset, std::span<std::byte> into) const;
  Status Write(uint64_t offset, std::span<const std::byte> bytes);
  // Cuts or extends the file to `size_bytes`, and reserves its space where the file system can.
  Status Reserve(uint64_t size_bytes);
  Status Sync();

  // Bypasses the page cache from now on, if a trial read shows that this works here.
  bool TryDirectIo();

 private:
  int fd_ = -1;
  std::filesystem::path path_;
};

}  // namespace reckv
