#include "cli/line_reader.h"

#include <fcntl.h>
#include <unistd.h>
#include <zlib.h>

#include <array>
#include <filesystem>
#include <new>
#include <utility>

#include "base/status.h"
#include "base/text_file.h"
#include "cli/descriptors.h"
#include "cli/files.h"

namespace reckv::cli {
namespace {

using namespace std::string_view_literals;
using Piece = std::array<char, 65536>;

// Refuses input whose first bytes are those of a format other than text.
Status CheckFormat(std::string_view start) {
  struct Format {
    size_t offset;
    std::string_view magic;
    std::string name;
    std::string command;
  };
  const auto pandas = [](const std::string& format) {
    return "python3 -c \"import pandas; pandas.read_" + format +
           "('FILE').to_json('log.jsonl', orient='records', lines=True, date_unit='ns')\"";
  };
  const Format formats[] = {{0, "PAR1\x15", "a Parquet file", pandas("parquet")},
                            {0, "ARROW1\0"sv, "an Arrow file", pandas("feather")},
                            {0, "PK\3\4", "a zip archive or an Excel workbook",
                             "unzip -p FILE NAME, or save the sheet as CSV"},
                            {0, "\x28\xB5\x2F\xFD", "packed with zstd", "zstd -dc FILE"},
                            {0, "\xFD\x37zXZ", "packed with xz", "xz -dc FILE"},
                            {4, "1AY&SY", "packed with bzip2", "bzip2 -dc FILE"},
                            {257, "ustar", "a tar archive", "tar -xOf FILE NAME"}};
  for (const Format& format : formats) {
    const bool whole_header = format.offset < 257 || start.find('\0') < format.offset;
    if (whole_header &&
        start.substr(std::min(format.offset, start.size())).starts_with(format.magic))
      return InvalidArgument("it is %s, not text; convert it with: %s", format.name,
                             format.command);
  }
  return {};
}

}  // namespace

struct LineReader::State {
  ~State() {
    inflateEnd(&gzip);
    if (descriptor > STDIN_FILENO) close(descriptor);
  }

  // Puts the next bytes of the file in `piece`, and gives their number, which is 0 at its end.
  Result<size_t> Read() {
    ssize_t bytes = 0;
    while ((bytes = read(descriptor, piece.data(), piece.size())) < 0) {
      if (!AwaitRetry(descriptor, POLLIN))
        return Unavailable("%s", Cannot("read", name, errno, "check the input"));
    }
    gzip.next_in = reinterpret_cast<Bytef*>(piece.data());
    return gzip.avail_in = bytes;
  }

  // gzread would not do: it waits until its buffer is full, even for plain text, so a program that
  // writes a line to a pipe and awaits the answer would never get one.
  Result<std::string_view> ReadAndUnpack() {
    if (!packed) {
      RECKV_ASSIGN_OR_RETURN(const size_t bytes, Read());
      // No text starts with gzip's first byte, which may be all that a pipe has given.
      packed = !started && bytes > 0 && piece[0] == '\x1F';
      if (!packed) return std::string_view(piece.data(), bytes);
      if (inflateInit2(&gzip, MAX_WBITS + 16) != Z_OK) throw std::bad_alloc();
    }
    gzip.next_out = reinterpret_cast<Bytef*>(unpacked.data());
    for (gzip.avail_out = unpacked.size(); gzip.avail_out == unpacked.size();) {
      const int result = inflate(&gzip, Z_NO_FLUSH);
      if (result == Z_STREAM_END) {
        inflateReset(&gzip);  // One gzip file may follow another.
      } else if (result == Z_BUF_ERROR) {
        RECKV_ASSIGN_OR_RETURN(const size_t bytes, Read());
        if (bytes == 0 && gzip.total_in == 0) break;
        if (bytes == 0) return InvalidArgument("its gzip data is cut short; copy the file again");
      } else if (result != Z_OK) {
        if (result == Z_MEM_ERROR) throw std::bad_alloc();
        return InvalidArgument("its gzip data is damaged; copy the file again");
      }
    }
    return std::string_view(unpacked.data(), unpacked.size() - gzip.avail_out);
  }

  // Replaces `unread` with the next piece of the input.
  Status Refill() {
    RECKV_ASSIGN_OR_RETURN(const std::string_view bytes, ReadAndUnpack());
    if (!std::exchange(started, true)) RECKV_RETURN_IF_ERROR(CheckFormat(bytes));
    ended = bytes.empty();
    RECKV_ASSIGN_OR_RETURN(unread, decoder.Decode(bytes));
    return {};
  }

  // A file may start with a mark, and so may any line where files were joined.
  Line Numbered(std::string_view text) {
    return {++lines, text.substr(text.starts_with(kUtf8Mark) ? kUtf8Mark.size() : 0)};
  }

  std::string name = "stdin";
  int descriptor = STDIN_FILENO;
  size_t max_line_bytes = 0;
  Piece piece;
  Piece unpacked;
  z_stream gzip = {};
  bool packed = false;
  bool started = false;
  TextDecoder decoder;
  std::string_view unread;  // The end of the text that Refill gave.
  std::string line;         // The start of a line that goes on in the next piece.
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
      return InvalidArgument("%s", Cannot("read", path, EISDIR, "name a file"));
    }
    state->name = path;
    state->descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    if (state->descriptor < 0)
      return InvalidArgument("%s", Cannot("read", path, errno, "check the path"));
  }
  return LineReader(std::move(state));
}

Result<std::optional<LineReader::Line>> LineReader::Next() {
  State& state = *state_;
  state.line.clear();
  while (!state.unread.empty() || !state.ended) {
    if (state.unread.empty()) RECKV_RETURN_IF_ERROR(state.Refill());
    const std::string_view part = state.unread.substr(0, state.unread.find('\n'));
    const bool complete = part.size() < state.unread.size();
    state.unread.remove_prefix(part.size() + (complete ? 1 : 0));
    if (state.skipping) {
      state.skipping = !complete;
    } else if (state.line.size() + part.size() > state.max_line_bytes) {
      state.skipping = !complete;
      return {Line{.number = ++state.lines, .too_long = true}};
    } else if (complete) {
      return {state.Numbered(state.line.empty() ? part : state.line.append(part))};
    } else {
      state.line += part;
    }
  }
  if (state.line.empty()) return {std::nullopt};
  return {state.Numbered(state.line)};
}

}  // namespace reckv::cli
