// Two ways to learn that an open file has been written, without reading it.
#pragma once

#include <chrono>
#include <cstdint>

namespace reckv {

// What fstat says of a file. A write moves both times before it changes a byte. `modified` can be
// set back; `changed` cannot, but chmod, link, unlink and rename move it too.
struct FileStamp {
  static FileStamp Of(int fd);
  // A stamp that any later write will move: this waits for a write in progress, and for the
  // kernel's clock to pass the file's last change. That takes a few milliseconds at most.
  static FileStamp Settled(int fd);

  bool operator==(const FileStamp&) const = default;

  uint64_t size_bytes = 0;
  std::chrono::nanoseconds modified{};
  std::chrono::nanoseconds changed{};
  int error = 0;  // The errno of an fstat that failed.
};

// Hears, through inotify, of this machine's write and truncate calls on one file, even if the
// writer then sets the modification time back. It does not hear of stores into a shared mapping.
class WriteWatch {
 public:
  explicit WriteWatch(int fd);
  WriteWatch(const WriteWatch&) = delete;
  WriteWatch& operator=(const WriteWatch&) = delete;
  ~WriteWatch();

  // False if the system refused the watch, which then hears nothing.
  bool active() const { return active_; }
  // Whether there was a write since the last call.
  bool TakeWrites();

 private:
  const int events_fd_;
  bool active_ = false;
};

}  // namespace reckv
