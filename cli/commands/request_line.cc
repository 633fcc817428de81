#include "request_line.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

#include "base/config/nearest_name.h"
#include "base/json.h"
#include "base/status.h"
#include "ranking_keys.h"

namespace reckv::tools {
namespace {

// Even 5.0 is refused: whatever wrote it rounds large ids.
constexpr const char* kAnInteger = "an integer of at most 64 bits, in plain digits";

Status Misplaced(std::string_view place, JsonValue value, const char* wanted) {
  return InvalidArgument("%s is %s; give %s", place, value.Excerpt(), wanted);
}

template <typename T, typename Field>
Status Store(JsonValue value, const std::optional<T>& typed, const char* wanted, Field& field) {
  if (!typed) return Misplaced(value.key(), value, wanted);
  field = *typed;
  return {};
}

Status StoreIds(JsonValue list, std::vector<int64_t>& ids) {
  if (!list.is_list()) {
    return Misplaced(list.key(), list,
                     list.key() == "timestamps" ? "a list of Unix seconds" : "a list of ids");
  }
  ids.reserve(list.size());
  for (const JsonValue value : list) {
    const std::optional<int64_t> id = value.integer();
    if (!id) return Misplaced(Formatted("%s[%d]", list.key(), ids.size()), value, kAnInteger);
    ids.push_back(*id);
  }
  return {};
}

template <auto field>
Status ReadIds(JsonValue value, RequestLine& line) {
  return StoreIds(value, line.requests.back().*field);
}

template <auto field>
Status ReadInteger(JsonValue value, RequestLine& line) {
  return Store(value, value.integer(), kAnInteger, line.requests.back().*field);
}

template <auto field>
Status ReadSwitch(JsonValue value, RequestLine& line) {
  return Store(value, value.boolean(), "true or false", line.requests.back().*field);
}

template <auto field>
Status ReadWord(JsonValue value, RequestLine& line) {
  return Store(value, value.string(), "a string", line.*field);
}

Status ReadUsers(JsonValue value, RequestLine& line) {
  if (value.size() <= kMaxListedUsers) return StoreIds(value, line.listed_users);
  return InvalidArgument("users has %d ids, over the limit of %d; split them over several lines",
                         value.size(), kMaxListedUsers);
}

Status ReadRankingOption(JsonValue value, RequestLine& line) {
  if (!value.number()) return Misplaced(value.key(), value, "a number, or leave it out");
  return line.requests.back().ranking.Set(value.key(), value.Text());
}

struct Key {
  std::string_view name;
  Status (*read)(JsonValue value, RequestLine& line);
};

constexpr auto kOwnKeys = std::to_array<Key>({
    {"user", ReadInteger<&Request::user>},
    {"context", ReadIds<&Request::context>},
    {"items", ReadIds<&Request::items>},
    {"actions", ReadIds<&Request::actions>},
    {"candidates", ReadIds<&Request::candidates>},
    {"timestamps", ReadIds<&Request::timestamps>},
    {"time", ReadInteger<&Request::time>},
    {"retrieve", ReadInteger<&Request::retrieve>},
    {"exclude_seen", ReadSwitch<&Request::exclude_seen>},
    {"user_vector", ReadSwitch<&Request::user_vector>},
    {"model", ReadWord<&RequestLine::model>},
    {"op", ReadWord<&RequestLine::op>},
    {"tier", ReadWord<&RequestLine::tier>},
    {"users", ReadUsers},
});

constexpr auto kKeys = [] {
  std::array<Key, kOwnKeys.size() + kRankingKeys.size()> keys{};
  auto* next = std::copy(kOwnKeys.begin(), kOwnKeys.end(), keys.data());
  for (const RankingKey& key : kRankingKeys) *next++ = {key.name, ReadRankingOption};
  return keys;
}();

Status CheckRequestKeys(const RequestLine& line) {
  for (const std::string_view key : {"tier", "users"}) {
    if (line.Has(key))
      return InvalidArgument(R"(a request takes no "%s"; remove it, or add an "op")", key);
  }
  if (line.Has("user")) return {};
  return InvalidArgument(R"(the request has no "user"; add the user's id)");
}

// Adds a request, or an op, to the line.
Status ReadObject(JsonValue object, const LineRules& rules, RequestLine& line) {
  if (!object.is_object()) {
    return Misplaced(line.is_batch ? "it" : "the line", object,
                     R"(an object such as {"user": 7, "items": [1], "candidates": [2]})");
  }
  line.requests.emplace_back();
  line.keys.clear();
  const std::optional<std::string> earlier_model = std::exchange(line.model, std::nullopt);
  for (const JsonValue value : object) {
    RECKV_ASSIGN_OR_RETURN(const Key* key, FindByName("key", value.key(), kKeys));
    if (line.Has(key->name)) return InvalidArgument(R"("%s" appears twice; keep one)", key->name);
    // Null leaves a key out. But leaving out an op's user could widen it from one user to all.
    if (value.is_null_or_absent() && key->name != "user" && key->name != "users") continue;
    line.keys.push_back(key->name);
    RECKV_RETURN_IF_ERROR(key->read(value, line));
  }
  if (line.model && !rules.takes_model)
    return InvalidArgument(R"(only a server's rank and prefetch take "model"; remove it)");
  if (line.requests.size() > 1 && line.model != earlier_model)
    return InvalidArgument(
        R"(its "model" is not that of the request before it; give each model a line of its own)");
  const Request& request = line.requests.back();
  bool signed_items = request.retrieve > 0;
  for (const JsonValue id : object["candidates"]) signed_items |= id.is_negative();
  line.forms.push_back({object["user"].Text(), signed_items, request.user_vector});

  if (!line.op) return CheckRequestKeys(line);
  if (!line.is_batch) return {};
  return InvalidArgument("a batch holds only requests; give an op a line of its own");
}

}  // namespace

bool RequestLine::Has(std::string_view key) const { return std::ranges::count(keys, key) > 0; }

Result<std::span<const UserId>> RequestLine::UsersToForget() const {
  if (Has("user") == Has("users")) {
    return InvalidArgument("%s", Has("user")
                                     ? R"(forget takes "user" or "users", not both; remove one)"
                                     : R"(forget needs "user" or a list of "users"; add one)");
  }
  return Has("user") ? std::span(&requests[0].user, 1) : std::span(listed_users);
}

Result<RequestLine> ParseRequestLine(std::string_view text, const LineRules& rules) {
  if (const size_t zero = text.find('\0'); zero != std::string_view::npos)
    return InvalidArgument("byte %d is zero; save the input as text", zero + 1);
  RECKV_ASSIGN_OR_RETURN(
      const JsonDocument json,
      JsonDocument::Parse(text, {.remedy = "write one whole JSON object or list on each line"}));
  const JsonValue root = json.root();
  RequestLine line = {.is_batch = root.is_list(), .op = rules.implied_op};
  if (!line.is_batch) {
    RECKV_RETURN_IF_ERROR(ReadObject(root, rules, line));
    return line;
  }
  if (root.size() > kMaxBatchRequests)
    return InvalidArgument("the batch is over the limit of %d requests; split it",
                           kMaxBatchRequests);
  for (const JsonValue object : root) {
    const size_t index = line.requests.size();
    if (const Status status = ReadObject(object, rules, line); !status.ok())
      return status.At(Formatted("request %d", index));
  }
  return line;
}

}  // namespace reckv::tools
