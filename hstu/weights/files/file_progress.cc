#include "hstu/weights/files/file_progress.h"

#include <fcntl.h>
#include <linux/fiemap.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "base/status.h"

namespace reckv {
namespace {

// NFS, CIFS and SMB2 also refuse a lease whenever their server has not delegated the file.
constexpr std::array<uint32_t, 3> kDelegatingFileSystems = {0x6969, 0xFF534D42, 0xFE534D42};

// The kernel grants a read lease only on a file that has no writer. Nothing if it will not say.
std::optional<bool> HasWriterByLease(int fd) {
  struct statfs system {};
  if (fstatfs(fd, &system) != 0 ||
      std::ranges::count(kDelegatingFileSystems, static_cast<uint32_t>(system.f_type)) > 0) {
    return std::nullopt;
  }
  // A writer that arrives during the lease raises a signal here. SIGIO, the default, would end the
  // process, whereas SIGURG is ignored.
  if (fcntl(fd, F_SETSIG, SIGURG) != 0) return std::nullopt;
  if (fcntl(fd, F_SETLEASE, F_RDLCK) != 0)
    return errno == EAGAIN ? std::optional(true) : std::nullopt;
  fcntl(fd, F_SETLEASE, F_UNLCK);
  return false;
}

bool HasOpenForWriting(const std::filesystem::path& process, const struct stat& file) {
  std::error_code error;
  for (std::filesystem::directory_iterator entry(process / "fd", error), end; entry != end;
       entry.increment(error)) {
    const char* const path = entry->path().c_str();
    // The link's mode is that of the descriptor. AT_STATX_DONT_SYNC keeps a dead mount, on which
    // the process has some other file, from blocking this call.
    struct stat link {};
    struct statx target {};
    if (lstat(path, &link) == 0 && (link.st_mode & S_IWUSR) != 0 &&
        statx(AT_FDCWD, path, AT_STATX_DONT_SYNC, STATX_INO, &target) == 0 &&
        target.stx_ino == file.st_ino &&
        makedev(target.stx_dev_major, target.stx_dev_minor) == file.st_dev) {
      return true;
    }
  }
  return false;
}

bool HasMappedForWriting(const std::filesystem::path& process, const struct stat& file) {
  const std::string identity =
      absl::StrFormat(" %02x:%02x %d ", major(file.st_dev), minor(file.st_dev), file.st_ino);
  std::ifstream maps(process / "maps");
  for (std::string line; std::getline(maps, line);) {
    if (absl::StrContains(line, "w-s ") && absl::StrContains(line, identity)) return true;
  }
  return false;
}

// The id of a process that writes the file, among those that this user may inspect.
std::optional<std::string> FindWriterInProc(int fd) {
  struct stat file {};
  if (fstat(fd, &file) != 0) return std::nullopt;
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc", error), end; entry != end;
       entry.increment(error)) {
    std::string id = entry->path().filename();
    if (absl::ascii_isdigit(id.front()) &&
        (HasOpenForWriting(entry->path(), file) || HasMappedForWriting(entry->path(), file))) {
      return id;
    }
  }
  return std::nullopt;
}

}  // namespace

Status CheckNoWriter(int fd) {
  const std::optional<bool> has_writer = HasWriterByLease(fd);
  if (has_writer.has_value() && !*has_writer) return {};
  const std::optional<std::string> writer = FindWriterInProc(fd);
  if (!has_writer.has_value() && !writer) return {};
  return Unavailable(
      "is still being written: %s has it open for writing; load it once that has closed it",
      writer ? "process " + *writer : "a process");
}

std::vector<FileRange> FindHoles(int fd, FileRange range, size_t most) {
  std::vector<FileRange> holes;
  const auto end = static_cast<off_t>(range.end());
  for (auto at = static_cast<off_t>(range.offset); at < end && holes.size() < most;) {
    const off_t hole = lseek(fd, at, SEEK_HOLE);
    if (hole < at || hole >= end) break;
    const off_t data = lseek(fd, hole, SEEK_DATA);
    at = data > hole ? std::min(data, end) : end;
    holes.push_back({static_cast<uint64_t>(hole), static_cast<size_t>(at - hole)});
  }
  return holes;
}

bool HasUnwrittenPart(int fd, FileRange range) {
  if (!FindHoles(fd, range, 1).empty()) return true;
  alignas(fiemap) std::array<std::byte, sizeof(fiemap) + sizeof(fiemap_extent)> memory{};
  auto* const query = reinterpret_cast<fiemap*>(memory.data());
  const auto* const extent = reinterpret_cast<fiemap_extent*>(memory.data() + sizeof(fiemap));
  for (uint64_t at = range.offset; at < range.end(); at = extent->fe_logical + extent->fe_length) {
    query->fm_start = at;
    query->fm_length = range.end() - at;
    query->fm_flags = FIEMAP_FLAG_SYNC;  // An extent stays unwritten until its pages are flushed.
    query->fm_extent_count = 1;
    if (ioctl(fd, FS_IOC_FIEMAP, query) != 0 || query->fm_mapped_extents == 0) break;
    if ((extent->fe_flags & FIEMAP_EXTENT_UNWRITTEN) != 0) return true;
  }
  return false;
}

}  // namespace reckv
