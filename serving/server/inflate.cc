#include "serving/server/inflate.h"

#define ZLIB_CONST
#include <zlib.h>

#include <array>

#include "absl/cleanup/cleanup.h"
#include "base/bad_alloc.h"

namespace reckv::serving {

Result<std::optional<std::string>> Inflate(std::string_view packed, size_t max_bytes) {
  constexpr int kEitherHeader = MAX_WBITS + 32;
  z_stream stream = {.next_in = reinterpret_cast<const Bytef*>(packed.data()),
                     .avail_in = static_cast<uInt>(packed.size())};
  int state = inflateInit2(&stream, kEitherHeader);
  const absl::Cleanup end = [&] { inflateEnd(&stream); };
  std::string plain;
  plain.reserve(max_bytes);
  std::array<char, 1 << 14> piece;
  while (state == Z_OK) {
    stream.next_out = reinterpret_cast<Bytef*>(piece.data());
    stream.avail_out = piece.size();
    state = inflate(&stream, Z_NO_FLUSH);
    if (stream.total_out > max_bytes) return std::optional<std::string>();
    plain.append(piece.data(), piece.size() - stream.avail_out);
  }
  if (state == Z_STREAM_END) return std::optional(std::move(plain));
  if (state == Z_MEM_ERROR) return OutOfMemory();
  return InvalidArgument("the body is not whole gzip or deflate data; correct its encoding");
}

}  // namespace reckv::serving
