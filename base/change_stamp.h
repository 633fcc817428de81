#pragma once

#include <sys/stat.h>

#include <filesystem>
#include <string>

#include "absl/strings/str_cat.h"

namespace reckv {

// A text that changes when the file is written, replaced or removed, also behind a symbolic link.
// The stamps of several files may be joined.
inline std::string ChangeStamp(const std::filesystem::path& path) {
  struct stat file {};
  stat(path.c_str(), &file);  // A missing file leaves zeros.
  return absl::StrCat(file.st_ino, ":", file.st_size, ":", file.st_ctim.tv_sec, ".",
                      file.st_ctim.tv_nsec, " ");
}

}  // namespace reckv
