// How far a replica has applied its list, as kept in each folder of ssd_cache_dir.
#pragma once

#include <span>
#include <string>

#include "reckv/status.h"
#include "reckv/types.h"

namespace reckv::serving {

// Each field is a mark, as MarkOf gives it.
struct FolderMarks {
  // For a replica that has stopped with nothing left to erase in the remote store.
  static constexpr const char* kSettled = "settled";

  std::string scrubbed;  // These users' old blocks are in none of the replica's folders.
  std::string swept;  // The replica has left none of these users' old blocks in the remote store.

  bool operator==(const FolderMarks&) const = default;
};

// The entries at the start of a list that each of the two marks stands for.
struct AppliedEntries {
  size_t scrubbed;
  size_t swept;
};

// Gives the least that any of `folders` vouches for. One that has never held blocks vouches for
// all, and one whose marks are missing or in doubt for none. Call it before a cache opens them,
// which removes the marks.
AppliedEntries ReadFolderMarks(std::span<const std::string> folders, std::span<const UserId> users);
// Passes over the folders that do not exist.
Status WriteFolderMarks(std::span<const std::string> folders, const FolderMarks& marks);

}  // namespace reckv::serving
