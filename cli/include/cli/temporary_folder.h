#pragma once

#include <filesystem>
#include <string_view>

#include "cli/cleanup.h"
#include "reckv/status.h"

namespace reckv::cli {

// A private folder that is removed, with all that it holds, when this object goes or a signal ends
// the program.
class TemporaryFolder {
 public:
  // The folder's name is `prefix` and a random ending.
  static Result<TemporaryFolder> Create(const std::filesystem::path& parent,
                                        std::string_view prefix);

  const std::filesystem::path& path() const { return path_; }

 private:
  explicit TemporaryFolder(const std::filesystem::path& path);

  std::filesystem::path path_;
  Cleanup remove_;
};

}  // namespace reckv::cli
