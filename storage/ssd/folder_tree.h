// A folder of ssd_cache_dir, and the subfolders that a server with models of several shapes has in
// it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>
#include <vector>

#include "reckv/status.h"
#include "storage/ssd/folder_lock.h"

namespace reckv {

inline constexpr std::string_view kShapeFolderPrefix = "shape-";
// Says how much of a server's list of forgotten users has been applied. It lies in the root.
inline constexpr std::string_view kForgetMarkFileName = "reckv.forget";

// Those of `root` and its subfolders that have a cache's files, in that order. A missing root has
// none, unless it lies behind a broken link, as to a disk that is not mounted.
Result<std::vector<std::filesystem::path>> CacheFoldersIn(const std::filesystem::path& root);

Status CreatePrivateFolder(const std::filesystem::path& folder);
// Fails if the folder's disk cannot give it `wanted_bytes`, of which it has `held_bytes` already.
Status CheckRoom(const std::filesystem::path& folder, uint64_t wanted_bytes, uint64_t held_bytes);
// Gives the size in bytes of the files removed. A shape's subfolder goes too, if that leaves it
// empty.
Result<uint64_t> RemoveCacheFiles(const FolderLock& held);
// Removes the mark that covers a root or a shape's subfolder, if there is one.
Status RemoveForgetMark(const std::filesystem::path& folder);
// The folder `to` has no blocks of its own.
Status MoveCacheFiles(const FolderLock& from, const FolderLock& to);

}  // namespace reckv
