// One line of input to `reckv score`.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "reckv/hstu.h"
#include "reckv/status.h"

namespace reckv::tools {

inline constexpr size_t kMaxLineMiB = 32;
inline constexpr size_t kMaxBatchRequests = 65536;
inline constexpr size_t kMaxListedUsers = 65536;

struct RequestLine {
  bool is_batch = false;
  // Exactly one unless `is_batch`. An op's user and history are here too.
  std::vector<Request> requests;
  // For each request, its user as the line spelt it: -1 and 18446744073709551615 are one user.
  std::vector<std::string> users;
  // For each request, whether it wrote any candidate with a minus sign.
  std::vector<bool> signed_candidates;

  // An op's own table says which of these keys it needs and takes.
  std::optional<std::string> op;
  std::string tier;
  std::vector<UserId> listed_users;  // The key "users".
  std::vector<std::string_view> keys;
};

// How the server's lines differ from those of `reckv score`.
struct LineRules {
  std::optional<std::string> implied_op;  // The line need not name it.
};

// A pure function that takes any bytes. It builds no tree, and stops at the first thing that a line
// may not hold, so its memory is a small multiple of the line's length.
Result<RequestLine> ParseRequestLine(std::string_view text, const LineRules& rules = {});

}  // namespace reckv::tools
