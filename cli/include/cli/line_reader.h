#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "reckv/status.h"

namespace reckv::cli {

// Reads lines of UTF-8 or marked UTF-16 as they arrive, in memory that the limit on their length
// bounds. It unpacks gzip, and refuses other packed and binary formats by name. The path "-" is
// stdin.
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
