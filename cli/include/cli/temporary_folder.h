#pragma once

#include <filesystem>
#include <string_view>
#include <utility>

#include "reckv/status.h"

namespace reckv::cli {

// A private folder that is removed, with all that it holds, when this object goes or a signal ends
// the program.
class TemporaryFolder {
 public:
  // The folder's name is `prefix` and a random ending.
  static Result<TemporaryFolder> Create(const std::filesystem::path& parent,
                                        std::string_view prefix);

  TemporaryFolder(TemporaryFolder&& other) noexcept : path_(std::exchange(other.path_, {})) {}
  TemporaryFolder& operator=(TemporaryFolder&&) = delete;
  ~TemporaryFolder();

  const std::filesystem::path& path() const { return path_; }

  // For a process about to die: any other thread that then creates or drops a folder waits forever.
  static void RemoveAllForExit();

 private:
  explicit TemporaryFolder(std::filesystem::path path) : path_(std::move(path)) {}
  std::filesystem::path path_;
};

}  // namespace reckv::cli
