#include "hstu/weights/files/file_watch.h"

#include <sys/inotify.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <ctime>
#include <thread>

namespace reckv {
namespace {

// The kernel's clock for file times ticks at least every 10 ms.
constexpr int kMaxTickWaitMs = 20;

std::chrono::nanoseconds SinceEpoch(const timespec& time) {
  // Unsigned, because a file's time can be set beyond the range of the result.
  return std::chrono::nanoseconds(static_cast<uint64_t>(time.tv_sec) * 1'000'000'000 +
                                  time.tv_nsec);
}

std::chrono::nanoseconds FileClock() {
  timespec now{};
  clock_gettime(CLOCK_REALTIME_COARSE, &now);
  return SinceEpoch(now);
}

}  // namespace

FileStamp FileStamp::Of(int fd) {
  struct stat facts {};
  if (fstat(fd, &facts) != 0) return {.error = errno};
  return FileStamp{static_cast<uint64_t>(facts.st_size), SinceEpoch(facts.st_mtim),
                   SinceEpoch(facts.st_ctim)};
}

FileStamp FileStamp::Settled(int fd) {
  const FileStamp stamp = Of(fd);
  for (int waited_ms = 0; waited_ms < kMaxTickWaitMs && FileClock() <= stamp.changed; ++waited_ms) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  // One long write moves the times only as it starts. It holds the inode's lock to its end, which
  // this call takes on ext4, Btrfs and tmpfs, and every read takes on XFS.
  lseek(fd, 0, SEEK_DATA);
  return stamp;
}

WriteWatch::WriteWatch(int fd) : events_fd_(inotify_init1(IN_NONBLOCK | IN_CLOEXEC)) {
  char path[32];  // The file's own name may already lead to another.
  std::snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
  active_ = events_fd_ >= 0 && inotify_add_watch(events_fd_, path, IN_MODIFY) >= 0;
}

WriteWatch::~WriteWatch() {
  if (events_fd_ >= 0) close(events_fd_);
}

bool WriteWatch::TakeWrites() {
  bool written = false;
  inotify_event event{};
  while (active_ && read(events_fd_, &event, sizeof(event)) > 0) {
    written |= (event.mask & (IN_MODIFY | IN_Q_OVERFLOW)) != 0;
  }
  return written;
}

}  // namespace reckv
