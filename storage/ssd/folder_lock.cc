#include "storage/ssd/folder_lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <cerrno>

#include "base/log.h"
#include "base/status.h"
#include "storage/io/close_on_fork.h"
#include "storage/ssd/ssd_format.h"

namespace reckv {
namespace {

// Beyond any content, because SMB refuses I/O on a range that another descriptor has locked.
constexpr off_t kLockedByte = off_t{1} << 62;

// The lock belongs to the open file, not to the process, so it also parts two caches of one
// process.
bool SetByteLock(const File& file, int16_t type) {
  struct flock range = {.l_type = type, .l_whence = SEEK_SET, .l_start = kLockedByte, .l_len = 1};
  return fcntl(file.fd(), F_OFD_SETLK, &range) == 0;
}

// Opens again if another thread forked meanwhile, since that child may share the open file.
Result<File> OpenUnshared(const std::filesystem::path& path, int flags) {
  constexpr int kAttempts = 8;
  for (int attempt = 1;; ++attempt) {
    const uint64_t forks = ForkCount();
    Result<File> file = File::Open(path, flags);
    if (ForkCount() == forks || attempt == kAttempts) return file;
  }
}

bool IsStillAtItsPath(const File& file) {
  struct stat opened {};
  struct stat named {};
  return fstat(file.fd(), &opened) == 0 && stat(file.path().c_str(), &named) == 0 &&
         opened.st_dev == named.st_dev && opened.st_ino == named.st_ino;
}

Status FolderInUse(const std::filesystem::path& folder) {
  return InvalidArgument(
      "%s is in use by another process or cache; stop that one, or give each its own "
      "ssd_cache_dir",
      FolderName(folder));
}

}  // namespace

std::string FolderName(const std::filesystem::path& folder) {
  return Formatted("SSD cache folder '%s'", folder.string());
}

Result<FolderLock> FolderLock::Take(const std::filesystem::path& folder) {
  FolderLock lock;
  RECKV_ASSIGN_OR_RETURN(lock.directory_, OpenUnshared(folder, O_RDONLY | O_DIRECTORY));
  if (flock(lock.directory_.fd(), LOCK_EX | LOCK_NB) != 0) {
    return errno == EWOULDBLOCK ? FolderInUse(folder) : FileError("lock", folder, errno);
  }
  RECKV_RETURN_IF_ERROR(lock.LockIndex());
  return lock;
}

Status FolderLock::LockIndex() {
  const std::filesystem::path path = folder() / kIndexFileName;
  Result<File> index = OpenUnshared(path, O_RDWR | O_CREAT);
  const Status writable = index.status();
  // A file that may not be written may still be removed, and a read lock keeps caches out as well.
  if (!writable.ok()) index = OpenUnshared(path, O_RDONLY | O_NONBLOCK);
  if (!index.ok()) return Status(writable);
  index_ = *std::move(index);

  if (SetByteLock(index_, writable.ok() ? F_WRLCK : F_RDLCK)) {
    // Another machine may have cleared the folder between the open and the lock.
    return IsStillAtItsPath(index_) ? Status() : FolderInUse(folder());
  }
  const int error = errno;
  if (error == EAGAIN || error == EACCES) return FolderInUse(folder());
  LogWarning("%s does not take file locks (%s); make sure that no other machine uses it",
             FolderName(folder()), ErrnoText(error));
  return {};
}

// Closing is not enough: a child that has only just been forked, or is about to exec, still shares
// the open files. In a forked child both descriptors are placeholders, and these calls fail.
FolderLock::~FolderLock() {
  if (index_.is_open()) SetByteLock(index_, F_UNLCK);
  if (directory_.is_open()) flock(directory_.fd(), LOCK_UN);
}

}  // namespace reckv
