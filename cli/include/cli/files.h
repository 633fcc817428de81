// A program's input and output, where the path "-" is stdin or stdout.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "reckv/status.h"

namespace reckv::cli {

inline const std::string kStandardStream = "-";

// Refuses a path that WriteOutput could not open. It changes nothing, so that a run that fails
// later leaves an earlier result in place.
Status CheckOutput(const std::string& path);

// Replaces a file's content, or writes to stdout with no buffering.
Status WriteOutput(const std::string& path, std::string_view text);

// Reads UTF-8 or UTF-16 lines as they arrive, in memory that the limit on their length bounds.
class LineReader {
 public:
  struct Line {
    size_t number = 0;      // From 1.
    std::string_view text;  // UTF-8, without "\n". Valid until the next call.
    bool too_long = false;  // Then `text` is empty, and the rest of the line is skipped.
  };

  static Result<LineReader> Open(const std::string& path, size_t max_line_bytes);

  LineReader(LineReader&&) noexcept;
  ~LineReader();

  // Nothing at the end of the input.
  Result<std::optional<Line>> Next();

 private:
  struct State;
  explicit LineReader(std::unique_ptr<State> state);
  std::unique_ptr<State> state_;
};

}  // namespace reckv::cli
