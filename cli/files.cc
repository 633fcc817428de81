#include "cli/files.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <filesystem>

#include "base/text_file.h"
#include "cli/wording.h"

namespace reckv::cli {
namespace {

constexpr mode_t kNewFileMode = 0666;

std::string Cannot(std::string_view verb, std::string_view name, int error,
                   std::string_view remedy) {
  return "cannot " + std::string(verb) + " " + std::string(name) + ": " +
         std::generic_category().message(error) + "; " + std::string(remedy);
}

// Whether a transfer that has just failed is worth repeating. The parent process may have left a
// shared pipe non-blocking.
bool AwaitRetry(int descriptor, decltype(pollfd::events) events) {
  if (errno != EAGAIN) return errno == EINTR;
  pollfd wanted{descriptor, events, 0};
  return poll(&wanted, 1, -1) >= 0 || errno == EINTR;
}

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
    return BadInput("stdout is closed; send it to a file, a pipe or /dev/null");
  }
  const int error = ProbeForWriting(path);
  if (error == 0) return {};
  return BadInput(Cannot("write", path, error, "name a file in a folder that you may write to"));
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
  return Failure(Cannot("write", path == kStandardStream ? "to stdout" : path, error,
                        error == EPIPE ? "its reader has stopped" : "send the output elsewhere"));
}

struct LineReader::State {
  ~State() {
    if (descriptor > STDIN_FILENO) close(descriptor);
  }

  // Replaces `unread` with the next piece of the input.
  Status Refill() {
    std::array<char, 65536> piece;
    ssize_t bytes = 0;
    while ((bytes = read(descriptor, piece.data(), piece.size())) < 0) {
      if (!AwaitRetry(descriptor, POLLIN)) {
        return Failure(Cannot("read", name, errno, "check the input"));
      }
    }
    decoded.clear();
    decoder.Decode({piece.data(), static_cast<size_t>(bytes)}, decoded);
    ended = bytes == 0;
    if (ended) decoder.Finish(decoded);
    unread = decoded;
    return {};
  }

  std::string name = "stdin";
  int descriptor = STDIN_FILENO;
  size_t max_line_bytes = 0;
  TextDecoder decoder;
  std::string decoded;
  std::string_view unread;  // The end of `decoded`.
  std::string line;
  size_t lines = 0;
  bool skipping = false;  // Through the rest of a line that is too long.
  bool ended = false;
};

LineReader::LineReader(std::unique_ptr<State> state) : state_(std::move(state)) {}
LineReader::LineReader(LineReader&&) noexcept = default;
LineReader::~LineReader() = default;

Result<LineReader> LineReader::Open(const std::string& path, size_t max_line_bytes) {
  auto state = std::make_unique<State>();
  state->max_line_bytes = max_line_bytes;
  // Only the pages that a line reaches become resident, and growth never holds two copies.
  state->line.reserve(max_line_bytes);
  if (path != kStandardStream) {
    if (std::error_code ignored; std::filesystem::is_directory(path, ignored)) {
      return BadInput(Cannot("read", path, EISDIR, "name a file"));
    }
    state->name = path;
    state->descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    if (state->descriptor < 0) return BadInput(Cannot("read", path, errno, "check the path"));
  }
  return LineReader(std::move(state));
}

Result<std::optional<LineReader::Line>> LineReader::Next() {
  State& state = *state_;
  state.line.clear();
  while (!state.unread.empty() || !state.ended) {
    if (state.unread.empty()) {
      if (Status status = state.Refill(); !status.ok()) return status;
    }
    const std::string_view part = state.unread.substr(0, state.unread.find('\n'));
    const bool complete = part.size() < state.unread.size();
    state.unread.remove_prefix(part.size() + (complete ? 1 : 0));
    if (state.skipping) {
      state.skipping = !complete;
    } else if (state.line.size() + part.size() > state.max_line_bytes) {
      state.skipping = !complete;
      return {Line{.number = ++state.lines, .too_long = true}};
    } else {
      state.line += part;
      if (complete) return {Line{++state.lines, state.line}};
    }
  }
  if (state.line.empty()) return {std::nullopt};
  return {Line{++state.lines, state.line}};
}

}  // namespace reckv::cli
