// Text as editors and shells really save it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "reckv/status.h"

namespace reckv {

// Turns a stream in UTF-8 or UTF-16, with or without a byte-order mark, into UTF-8 without one.
// Unmarked UTF-16 is recognised by its first character, which must be in Latin-1. Broken input
// comes out as invalid UTF-8, for the parser to refuse.
class TextDecoder {
 public:
  // Appends the stream's next piece to `text`, holding back at most an unfinished character.
  void Decode(std::string_view piece, std::string& text);
  // Call at the end of the stream.
  void Finish(std::string& text);

 private:
  enum class Encoding : uint8_t { kUnknown, kUtf8, kUtf16Little, kUtf16Big };

  void DetectEncoding();
  void DecodeUtf16(std::string& text);

  Encoding encoding_ = Encoding::kUnknown;
  std::string held_;
};

// The text of a small file or pipe, decoded as above and with "\n" ending its lines. Fails with
// kInvalidArgument, naming the file, if it is unreadable, binary or larger than `max_bytes`.
Result<std::string> ReadTextFile(const std::filesystem::path& path, size_t max_bytes);

}  // namespace reckv
