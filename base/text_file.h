// Text as editors and shells really save it.
#pragma once

#include <iconv.h>

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "reckv/status.h"

namespace reckv {

inline constexpr std::string_view kUtf8Mark = "\xEF\xBB\xBF";

// Turns a stream that starts with UTF-16's byte-order mark into UTF-8. Any other passes unchanged.
class TextDecoder {
 public:
  // The text of the stream's next piece, valid until the next call. An empty piece ends the stream.
  Result<std::string_view> Decode(std::string_view piece);

 private:
  bool started_ = false;
  std::unique_ptr<void, int (*)(iconv_t)> from_utf16_{nullptr, iconv_close};
  std::string undecoded_;  // Between calls, the start of a character that the next piece finishes.
  std::string text_;
};

// The text of a small file or pipe, in UTF-8 without a mark and with "\n" ending its lines. Fails
// with kInvalidArgument, naming the file, if it is unreadable, binary or larger than `max_bytes`.
Result<std::string> ReadTextFile(const std::filesystem::path& path, size_t max_bytes);

}  // namespace reckv
