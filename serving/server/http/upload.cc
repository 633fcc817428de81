#include "serving/server/http/upload.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "base/units.h"

namespace reckv::serving {

Status Upload::Append(std::string_view bytes) {
  while (!bytes.empty()) {
    if (pieces.empty() || pieces.back().size() == pieces.back().capacity()) {
      size_t room = std::max(bytes.size(), std::min(size, kMiB));
      if (declared_bytes > size) room = std::min(room, declared_bytes - size);
      RECKV_RETURN_IF_ERROR(memory.ResizeForUpload(size + room, declared_bytes));
      pieces.emplace_back().reserve(room);
    }
    std::string& piece = pieces.back();
    const std::string_view part = bytes.substr(0, piece.capacity() - piece.size());
    piece += part;
    size += part.size();
    bytes.remove_prefix(part.size());
  }
  return {};
}

std::string Upload::Join() {
  std::vector<std::string> taken = std::exchange(pieces, {});
  return taken.size() == 1 ? std::move(taken.front()) : absl::StrJoin(taken, "");
}

}  // namespace reckv::serving
