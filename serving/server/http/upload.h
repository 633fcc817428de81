// An HTTP request's body, while it arrives.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "serving/server/memory_budget.h"

namespace reckv::serving {

// It holds at most twice what has arrived, whatever length was declared. It grows by adding
// pieces, so a transport's thread never copies what it already has.
struct Upload {
  // Either may throw std::bad_alloc.
  Status Append(std::string_view bytes);
  // Frees the pieces, but leaves `memory` as it is.
  std::string Join();

  Reservation memory;
  size_t declared_bytes = 0;  // 0 if the length is unknown.
  size_t size = 0;
  std::vector<std::string> pieces = {};
};

}  // namespace reckv::serving
