#include "cli/files.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>

#include "base/status.h"
#include "cli/descriptors.h"

namespace reckv::cli {
namespace {

constexpr mode_t kNewFileMode = 0666;

// These two give an errno, or 0.
int WriteAll(int descriptor, std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = write(descriptor, text.data(), text.size());
    if (written >= 0) {
      text.remove_prefix(written);
    } else if (!AwaitRetry(descriptor, POLLOUT)) {
      return errno;
    }
  }
  return 0;
}

int ProbeForWriting(const std::string& path) {
  const int created = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, kNewFileMode);
  if (created >= 0) {
    close(created);
    unlink(path.c_str());
    return 0;
  }
  if (errno != EEXIST) return errno;
  if (std::error_code ignored; std::filesystem::is_directory(path, ignored)) return EISDIR;
  // Opening a named pipe, even briefly, would end its reader's input.
  return access(path.c_str(), W_OK) == 0 ? 0 : errno;
}

}  // namespace

Status CheckOutput(const std::string& path) {
  if (path == kStandardStream) {
    if ((fcntl(STDOUT_FILENO, F_GETFL) & O_ACCMODE) != O_RDONLY) return {};
    return InvalidArgument("stdout is closed; send it to a file, a pipe or /dev/null");
  }
  const int error = ProbeForWriting(path);
  if (error == 0) return {};
  return InvalidArgument(
      "%s", Cannot("write", path, error, "name a file in a folder that you may write to"));
}

Status WriteOutput(const std::string& path, std::string_view text) {
  int error = 0;
  if (path == kStandardStream) {
    error = WriteAll(STDOUT_FILENO, text);
  } else {
    const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, kNewFileMode);
    error = file < 0 ? errno : WriteAll(file, text);
    if (file >= 0 && close(file) != 0 && error == 0) error = errno;
  }
  if (error == 0) return {};
  return Unavailable(
      "%s", Cannot("write", path == kStandardStream ? "to stdout" : path, error,
                   error == EPIPE ? "its reader has stopped" : "send the output elsewhere"));
}

}  // namespace reckv::cli
