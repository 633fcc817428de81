#pragma once

#include <filesystem>
#include <string>

#include "reckv/status.h"
#include "storage/io/file.h"

namespace reckv {

// How messages name an SSD cache folder.
std::string FolderName(const std::filesystem::path& folder);

// Keeps every other cache out of an SSD folder: in this process, in another, or on another client
// of a network file system. It belongs to the process that took it. A forked child neither keeps it
// held nor can release it. docs/internals/formats.md has the protocol.
class FolderLock {
 public:
  // Never waits. Creates the index file, empty, if the folder has none.
  static Result<FolderLock> Take(const std::filesystem::path& folder);

  FolderLock() = default;
  FolderLock(FolderLock&&) noexcept = default;
  FolderLock& operator=(FolderLock&&) noexcept = default;
  ~FolderLock();

  const std::filesystem::path& folder() const { return directory_.path(); }
  // Makes the names of the folder's files survive a power cut.
  Status SyncFolder() { return directory_.Sync(); }

 private:
  Status LockIndex();

  File directory_;
  File index_;  // Used for no I/O: a request in flight would keep it, and so its lock, alive.
};

}  // namespace reckv
