#include "base/text_file.h"

#include <array>
#include <cerrno>
#include <cstdio>
#include <utility>

#include "absl/strings/str_replace.h"
#include "base/status.h"
#include "base/units.h"

namespace reckv {

Result<std::string_view> TextDecoder::Decode(std::string_view piece) {
  // No UTF-8 has either byte of the mark. iconv takes the byte order from it.
  if (!std::exchange(started_, true) && (piece.starts_with('\xFF') || piece.starts_with('\xFE'))) {
    iconv_t opened = iconv_open("UTF-8", "UTF-16");
    if (reinterpret_cast<intptr_t>(opened) == -1)
      return InvalidArgument("this system's iconv cannot read UTF-16; save the text as UTF-8");
    from_utf16_.reset(opened);
  }
  if (!from_utf16_) return piece;
  undecoded_ += piece;
  text_.resize(2 * undecoded_.size());
  char* in = undecoded_.data();
  char* out = text_.data();
  size_t in_bytes = undecoded_.size();
  size_t out_bytes = text_.size();
  if (iconv(from_utf16_.get(), &in, &in_bytes, &out, &out_bytes) == SIZE_MAX &&
      (errno != EINVAL || piece.empty())) {
    return InvalidArgument("it starts as UTF-16, but is damaged or cut short; save it as UTF-8");
  }
  undecoded_.erase(0, in - undecoded_.data());
  return std::string_view(text_.data(), out);
}

Result<std::string> ReadTextFile(const std::filesystem::path& path, size_t max_bytes) {
  const auto unreadable = [&](int error) {
    return InvalidArgument("cannot read %s: %s; check the path", path.string(), ErrnoText(error));
  };
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "rbe"), std::fclose);
  if (file == nullptr) return unreadable(errno);

  TextDecoder decoder;
  std::string text;
  std::array<char, 4 * kKiB> piece;
  for (size_t bytes = 1, total_bytes = 0; bytes > 0;) {
    bytes = std::fread(piece.data(), 1, piece.size(), file.get());
    if (std::ferror(file.get()) != 0) return unreadable(errno);
    if ((total_bytes += bytes) > max_bytes) {
      return InvalidArgument("%s is over the limit of %d KiB; check that it is the right file",
                             path.string(), max_bytes / kKiB);
    }
    const Result<std::string_view> decoded = decoder.Decode({piece.data(), bytes});
    if (!decoded.ok()) return decoded.status().At(path.string());
    text += *decoded;
  }
  if (text.find('\0') != std::string::npos) {
    return InvalidArgument(
        "%s holds zero bytes, so it is not text, or is UTF-16 without a byte-order mark; save it "
        "as UTF-8",
        path.string());
  }
  if (text.starts_with(kUtf8Mark)) text.erase(0, kUtf8Mark.size());
  return absl::StrReplaceAll(text, {{"\r\n", "\n"}, {"\r", "\n"}});
}

}  // namespace reckv
