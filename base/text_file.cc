#include "base/text_file.h"

#include <array>
#include <cerrno>
#include <cstdio>
#include <memory>

#include "absl/strings/str_replace.h"
#include "base/status.h"
#include "base/units.h"

namespace reckv {
namespace {

constexpr std::string_view kUtf8Mark = "\xEF\xBB\xBF";
constexpr char kNeverInUtf8 = '\xFF';

void AppendUtf8(uint32_t code, std::string& text) {
  constexpr std::array<uint32_t, 4> kLeads = {0x00, 0xC0, 0xE0, 0xF0};
  const int tails = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
  text += static_cast<char>(kLeads[tails] | code >> (6 * tails));
  for (int i = tails - 1; i >= 0; --i) text += static_cast<char>(0x80 | (code >> (6 * i) & 0x3F));
}

struct CloseFile {
  void operator()(std::FILE* file) const { std::fclose(file); }
};

}  // namespace

void TextDecoder::Decode(std::string_view piece, std::string& text) {
  held_ += piece;
  if (encoding_ == Encoding::kUnknown) DetectEncoding();
  if (encoding_ == Encoding::kUtf8) {
    text += held_;
    held_.clear();
  } else if (encoding_ != Encoding::kUnknown) {
    DecodeUtf16(text);
  }
}

void TextDecoder::Finish(std::string& text) {
  if (encoding_ == Encoding::kUnknown) {
    text += held_;
  } else if (!held_.empty()) {
    text += kNeverInUtf8;
  }
  held_.clear();
}

void TextDecoder::DetectEncoding() {
  if (held_.size() < 2 || held_ == kUtf8Mark.substr(0, 2)) return;
  const bool little_mark = held_.starts_with("\xFF\xFE");
  const bool big_mark = held_.starts_with("\xFE\xFF");
  if (little_mark || (held_[0] != 0 && held_[1] == 0)) {
    encoding_ = Encoding::kUtf16Little;
  } else if (big_mark || (held_[0] == 0 && held_[1] != 0)) {
    encoding_ = Encoding::kUtf16Big;
  } else {
    encoding_ = Encoding::kUtf8;
  }
  if (little_mark || big_mark) {
    held_.erase(0, 2);
  } else if (held_.starts_with(kUtf8Mark)) {
    held_.erase(0, kUtf8Mark.size());
  }
}

void TextDecoder::DecodeUtf16(std::string& text) {
  const size_t high = encoding_ == Encoding::kUtf16Little ? 1 : 0;
  const auto unit = [&](size_t at) -> uint32_t {
    return static_cast<uint8_t>(held_[at + high]) << 8 | static_cast<uint8_t>(held_[at + 1 - high]);
  };
  size_t at = 0;
  for (; at + 2 <= held_.size(); at += 2) {
    uint32_t code = unit(at);
    if ((code & 0xFC00) == 0xD800) {  // The first of a surrogate pair.
      if (at + 4 > held_.size()) break;
      if ((unit(at + 2) & 0xFC00) == 0xDC00) {
        at += 2;
        code = 0x10000 + ((code & 0x3FF) << 10 | (unit(at) & 0x3FF));
      }
    }
    AppendUtf8(code, text);
  }
  held_.erase(0, at);
}

Result<std::string> ReadTextFile(const std::filesystem::path& path, size_t max_bytes) {
  const auto unreadable = [&](int error) {
    return InvalidArgument("cannot read %s: %s; check the path", path.string(), ErrnoText(error));
  };
  const std::unique_ptr<std::FILE, CloseFile> file(std::fopen(path.c_str(), "rbe"));
  if (file == nullptr) return unreadable(errno);

  TextDecoder decoder;
  std::string text;
  std::array<char, 4 * kKiB> piece;
  size_t total_bytes = 0;
  while (const size_t bytes = std::fread(piece.data(), 1, piece.size(), file.get())) {
    total_bytes += bytes;
    if (total_bytes > max_bytes) {
      return InvalidArgument("%s is over the limit of %d KiB; check that it is the right file",
                             path.string(), max_bytes / kKiB);
    }
    decoder.Decode({piece.data(), bytes}, text);
  }
  if (std::ferror(file.get()) != 0) return unreadable(errno);
  decoder.Finish(text);
  if (text.find('\0') != std::string::npos) {
    return InvalidArgument("%s holds zero bytes, so it is not text; save it as UTF-8",
                           path.string());
  }
  return absl::StrReplaceAll(text, {{"\r\n", "\n"}, {"\r", "\n"}});
}

}  // namespace reckv
