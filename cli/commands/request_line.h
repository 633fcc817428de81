// One line of input to `reckv score`.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "reckv/hstu.h"
#include "reckv/status.h"

namespace reckv::tools {

inline constexpr size_t kMaxLineMiB = 32;
inline constexpr size_t kMaxBatchRequests = 65536;
inline constexpr size_t kMaxListedUsers = 65536;

// What an answer takes from the way in which its request was written.
struct AnswerForm {
  std::string user;  // The user keeps its spelling: -1 and 18446744073709551615 are one user.
  bool signed_items = false;  // It retrieves, or it wrote a candidate with a minus sign.
  bool user_vector = false;
};

struct RequestLine {
  bool Has(std::string_view key) const;
  // The "user" or the "users" of a line whose op is `forget`.
  Result<std::span<const UserId>> UsersToForget() const;

  bool is_batch = false;
  // Exactly one unless `is_batch`. An op's user and history are here too.
  std::vector<Request> requests;
  std::vector<AnswerForm> forms;  // There is one form for each request.

  std::optional<std::string> model;  // All the requests of a batch name the same one, or none.

  // An op's own table says which of these keys it needs and takes.
  std::optional<std::string> op;
  std::string tier;
  std::vector<UserId> listed_users;  // The key "users".
  std::vector<std::string_view> keys;
};

struct LineRules {
  std::optional<std::string> implied_op = {};  // For a line that names none.
  bool takes_model = false;
};

// A pure function that takes any bytes.
Result<RequestLine> ParseRequestLine(std::string_view text, const LineRules& rules = {});

}  // namespace reckv::tools
