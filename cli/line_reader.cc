#include "cli/line_reader.h"

#include <fcntl.h>
#include <unistd.h>
#include <zlib.h>

#include <array>
#include <filesystem>
#include <new>
#include <utility>

#include "base/text_file.h"
#include "cli/descriptors.h"
#include "cli/files.h"
#include "cli/wording.h"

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
      return BadInput("it is " + format.name + ", not text; convert it with: " + format.command);
  }
  return {};
}

}  // namespace

// One gzip file may follow another in a stream.
class Gunzip {
 public:
  Gunzip() { ready_ = inflateInit2(&stream_, MAX_WBITS + 16) == Z_OK; }
  ~Gunzip() { inflateEnd(&stream_); }
  Gunzip(const Gunzip&) = delete;
  Gunzip& operator=(const Gunzip&) = delete;

  bool wants_input() const { return stream_.avail_in == 0 && !output_was_full_; }
  bool inside_file() const { return inside_file_; }
  // Borrows `packed` until it wants input again.
  void Feed(std::string_view packed) {
    stream_.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(packed.data()));
    stream_.avail_in = packed.size();
  }

  // The next bytes, which may be none.
  Result<std::string_view> Next() {
    stream_.next_out = reinterpret_cast<Bytef*>(output_.data());
    stream_.avail_out = output_.size();
    const int result = ready_ ? inflate(&stream_, Z_NO_FLUSH) : Z_MEM_ERROR;
    if (result == Z_MEM_ERROR) throw std::bad_alloc();
    if (result != Z_OK && result != Z_STREAM_END && result != Z_BUF_ERROR)
      return BadInput("its gzip data is damaged; copy the file again");
    inside_file_ = result != Z_STREAM_END;
    output_was_full_ = inside_file_ && stream_.avail_out == 0;
    const std::string_view unpacked(output_.data(), output_.size() - stream_.avail_out);
    if (!inside_file_) inflateReset(&stream_);
    return unpacked;
  }

 private:
  z_stream stream_ = {};
  Piece output_;
  bool ready_ = false;
  bool inside_file_ = true;
  bool output_was_full_ = false;
};

struct LineReader::State {
  ~State() {
    if (descriptor > STDIN_FILENO) close(descriptor);
  }

  // The next bytes of the file, in `piece`. None at its end.
  Result<std::string_view> Read() {
    ssize_t bytes = 0;
    while ((bytes = read(descriptor, piece.data(), piece.size())) < 0) {
      if (!AwaitRetry(descriptor, POLLIN)) {
        return Failure(Cannot("read", name, errno, "check the input"));
      }
    }
    ended = bytes == 0;
    return std::string_view(piece.data(), bytes);
  }

  Result<std::string_view> ReadAndUnpack() {
    if (!gunzip || gunzip->wants_input()) {
      Result<std::string_view> bytes = Read();
      if (!bytes.ok()) return bytes;
      // No text starts with gzip's first byte, which may be all that a pipe has given.
      if (!started && !gunzip && bytes->starts_with('\x1F')) gunzip = std::make_unique<Gunzip>();
      if (!gunzip || (ended && !gunzip->inside_file())) return bytes;
      if (ended) return BadInput("its gzip data is cut short; copy the file again");
      gunzip->Feed(*bytes);
    }
    return gunzip->Next();
  }

  // Replaces `unread` with the next piece of the input.
  Status Refill() {
    const Result<std::string_view> bytes = ReadAndUnpack();
    if (!bytes.ok()) return bytes.status();
    if (!bytes->empty() && !std::exchange(started, true)) {
      if (Status text = CheckFormat(*bytes); !text.ok()) return text;
    }
    decoded.clear();
    decoder.Decode(*bytes, decoded);
    if (ended) decoder.Finish(decoded);
    unread = decoded;
    return {};
  }

  std::string name = "stdin";
  int descriptor = STDIN_FILENO;
  size_t max_line_bytes = 0;
  Piece piece;
  std::unique_ptr<Gunzip> gunzip;
  bool started = false;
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
