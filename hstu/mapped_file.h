#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>

#include "reckv/status.h"

namespace reckv {

// A whole regular file, mapped read-only. Its pages are read when first touched.
class MappedFile {
 public:
  static Result<std::shared_ptr<const MappedFile>> Open(const std::filesystem::path& path);

  // Takes over a mapping.
  explicit MappedFile(std::span<std::byte> bytes) : bytes_(bytes) {}
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::span<const std::byte> bytes() const { return bytes_; }

  // Takes `part` of the file out of this process's resident memory. It can still be read.
  void Release(std::span<const std::byte> part) const;

 private:
  std::span<std::byte> bytes_;
};

}  // namespace reckv
