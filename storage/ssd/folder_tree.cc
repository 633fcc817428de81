#include "storage/ssd/folder_tree.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "base/status.h"
#include "base/units.h"
#include "storage/ssd/ssd_format.h"

namespace reckv {
namespace {

namespace fs = std::filesystem;

bool IsShapeFolder(const fs::path& folder) {
  return folder.filename().native().starts_with(kShapeFolderPrefix);
}

// What cannot be looked at counts as there, so that opening it reports the cause.
bool HasCacheFiles(const fs::path& folder) {
  std::error_code error;
  return fs::exists(folder / kIndexFileName, error) || error ||
         fs::exists(folder / kDataFileName, error) || error;
}

bool IsBehindABrokenLink(fs::path path) {
  std::error_code error;
  for (; path.has_relative_path() && !fs::exists(path, error); path = path.parent_path()) {
    if (fs::is_symlink(path, error)) return true;
  }
  return false;
}

void RemoveIfEmptyShapeFolder(const fs::path& folder) {
  if (IsShapeFolder(folder)) rmdir(folder.c_str());
}

}  // namespace

Result<std::vector<fs::path>> CacheFoldersIn(const fs::path& root) {
  std::vector<fs::path> folders;
  std::error_code error;
  for (fs::directory_iterator child(root, error), end; child != end; child.increment(error)) {
    if (IsShapeFolder(child->path()) && HasCacheFiles(child->path()))
      folders.push_back(child->path());
  }
  if (error == std::errc::no_such_file_or_directory && !IsBehindABrokenLink(root)) return folders;
  if (error) return FileError("list", root, error.value());
  std::ranges::sort(folders);
  if (HasCacheFiles(root)) folders.insert(folders.begin(), root);
  return folders;
}

Status CreatePrivateFolder(const fs::path& folder) {
  std::error_code error;
  if (fs::create_directories(folder, error)) fs::permissions(folder, fs::perms::owner_all, error);
  return error ? FileError("create", folder, error.value()) : Status();
}

Status CheckRoom(const fs::path& folder, uint64_t wanted_bytes, uint64_t held_bytes) {
  std::error_code error;
  const fs::space_info space = fs::space(folder, error);
  // A file system that does not know its size reports a capacity of 0.
  if (error || space.capacity == 0 || wanted_bytes <= held_bytes + space.available) return {};
  return InvalidArgument(
      "%s needs %.2f GiB, but its disk has room for %.2f GiB; lower ssd_cache_gb or free some "
      "space",
      FolderName(folder), ToGiB(wanted_bytes), ToGiB(held_bytes + space.available));
}

Result<uint64_t> RemoveCacheFiles(const FolderLock& held) {
  uint64_t removed_bytes = 0;
  // The index goes last, because the lock is on it.
  for (const char* name : {kDataFileName, kIndexFileName}) {
    std::error_code error;
    const uint64_t size = fs::file_size(held.folder() / name, error);
    if (error == std::errc::no_such_file_or_directory) continue;
    if (!error) fs::remove(held.folder() / name, error);
    if (error) return FileError("remove", held.folder() / name, error.value());
    removed_bytes += size;
  }
  RemoveIfEmptyShapeFolder(held.folder());
  return removed_bytes;
}

Status RemoveForgetMark(const fs::path& folder) {
  const auto remove_in = [](const fs::path& root) -> Status {
    std::error_code error;
    if (!fs::remove(root / kForgetMarkFileName, error))
      return error ? FileError("remove", root / kForgetMarkFileName, error.value()) : Status();
    RECKV_ASSIGN_OR_RETURN(File directory, File::Open(root, O_RDONLY | O_DIRECTORY));
    return directory.Sync();
  };
  if (IsShapeFolder(folder)) RECKV_RETURN_IF_ERROR(remove_in(folder / ".."));
  return remove_in(folder);
}

// The data goes first: if the process dies in between, the index is rebuilt from it.
Status MoveCacheFiles(const FolderLock& from, const FolderLock& to) {
  for (const char* name : {kDataFileName, kIndexFileName}) {
    std::error_code error;
    fs::rename(from.folder() / name, to.folder() / name, error);
    if (error && error != std::errc::no_such_file_or_directory)
      return FileError("move", from.folder() / name, error.value());
  }
  RemoveIfEmptyShapeFolder(from.folder());
  return {};
}

}  // namespace reckv
