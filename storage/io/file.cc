#include "storage/io/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "base/status.h"
#include "storage/io/close_on_fork.h"

namespace reckv {

Status FileError(std::string_view action, const std::filesystem::path& path, int error) {
  const std::string what = Formatted("cannot %s '%s': %s", action, path.string(), ErrnoText(error));
  switch (error) {
    case ENOSPC:
    case EDQUOT:
    case EFBIG:
      return InvalidArgument("%s; lower ssd_cache_gb or free some space", what);
    case EACCES:
    case EEXIST:
    case EISDIR:
    case ELOOP:
    case ENAMETOOLONG:
    case ENOENT:
    case ENOTDIR:
    case EPERM:
    case EROFS:
      return InvalidArgument("%s; name a folder that this user may write to", what);
    default:
      return Unavailable("%s; check the disk", what);
  }
}

Result<File> File::Open(const std::filesystem::path& path, int flags) {
  const int fd = open(path.c_str(), flags | O_CLOEXEC, S_IRUSR | S_IWUSR);
  if (fd < 0) return FileError("open", path, errno);
  File file(fd);
  file.path_ = path;
  return file;
}

File::File(int fd) : fd_(fd) { CloseOnFork(fd_); }

File::~File() {
  if (fd_ < 0) return;
  CancelCloseOnFork(fd_);
  close(fd_);
}

uint64_t File::Size() const {
  struct stat info {};
  return fstat(fd_, &info) == 0 ? info.st_size : 0;
}

bool File::IsHole(uint64_t offset, uint64_t size_bytes) const {
  const off_t data = lseek(fd_, static_cast<off_t>(offset), SEEK_DATA);
  return data < 0 ? errno == ENXIO : static_cast<uint64_t>(data) >= offset + size_bytes;
}

Status File::Read(uint64_t offset, std::span<std::byte> into) const {
  // Direct I/O refuses the unaligned read that would otherwise discover the end of the file.
  const uint64_t end = Size();
  while (!into.empty() && offset < end) {
    const ssize_t got = pread(fd_, into.data(), into.size(), static_cast<off_t>(offset));
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) return FileError("read", path_, errno);
    if (got == 0) break;
    offset += got;
    into = into.subspan(got);
  }
  std::ranges::fill(into, std::byte{0});
  return {};
}

Status File::Write(uint64_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t put = pwrite(fd_, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (put < 0 && errno == EINTR) continue;
    if (put <= 0) return FileError("write", path_, put < 0 ? errno : EIO);
    offset += put;
    bytes = bytes.subspan(put);
  }
  return {};
}

Status File::Reserve(uint64_t size_bytes) {
  const auto old_size = static_cast<off_t>(Size());
  const auto new_size = static_cast<off_t>(size_bytes);
  if (new_size > old_size && fallocate(fd_, 0, old_size, new_size - old_size) != 0 &&
      errno != EOPNOTSUPP) {
    const int error = errno;
    // A failed fallocate keeps what it had taken, which is all that the disk had left.
    if (ftruncate(fd_, old_size) != 0) return FileError("resize", path_, errno);
    return FileError("reserve space for", path_, error);
  }
  if (new_size != old_size && ftruncate(fd_, new_size) != 0) {
    return FileError("resize", path_, errno);
  }
  return {};
}

Status File::Sync() { return fsync(fd_) == 0 ? Status() : FileError("sync", path_, errno); }

bool File::TryDirectIo() {
  const int flags = fcntl(fd_, F_GETFL);
  if (fcntl(fd_, F_SETFL, flags | O_DIRECT) != 0) return false;
  alignas(kSectorBytes) std::array<std::byte, kSectorBytes> sector{};
  if (pread(fd_, sector.data(), sector.size(), 0) >= 0) return true;
  fcntl(fd_, F_SETFL, flags);
  return false;
}

}  // namespace reckv
