#include "storage/redis/redis_identity.h"

#include <algorithm>
#include <charconv>
#include <utility>

#include "absl/strings/str_split.h"

namespace reckv {
namespace {

RedisCommand Hello() { return {{"HELLO", "2"}, nullptr}; }
RedisCommand Info(absl::string_view section) { return {{"INFO", section}, nullptr}; }

uint64_t LeadingNumber(absl::string_view text) {
  uint64_t number = 0;
  std::from_chars(text.data(), text.data() + text.size(), number);
  return number;
}

// HELLO, Redis's INFO and Valkey's INFO each have their own words.
void LearnField(absl::string_view name, absl::string_view value, RedisIdentity& identity) {
  if (name == "mode" || name == "redis_mode" || name == "server_mode") {
    if (value == "standalone") identity.mode = RedisIdentity::Mode::kStandalone;
    if (value == "cluster") identity.mode = RedisIdentity::Mode::kCluster;
    if (value == "sentinel") identity.mode = RedisIdentity::Mode::kSentinel;
  } else if (name == "role") {
    if (value == "master") identity.role = RedisIdentity::Role::kPrimary;
    if (value == "replica" || value == "slave") identity.role = RedisIdentity::Role::kReplica;
  } else if (name == "run_id") {
    identity.run_id = std::string(value);
  } else if (name == "master_replid") {
    identity.replication_id = std::string(value);
  } else if (name == "master_repl_offset") {
    identity.written_offset = LeadingNumber(value);
  }
}

// The line of a replica is "slave0:ip=::1,port=6380,state=online,offset=42,lag=0".
void LearnReplica(absl::string_view line, RedisIdentity& identity) {
  constexpr absl::string_view kOffset = ",offset=";
  if (const size_t at = line.find(kOffset); at != line.npos) {
    identity.confirmed_offset =
        std::min(identity.confirmed_offset, LeadingNumber(line.substr(at + kOffset.size())));
  }
}

}  // namespace

std::vector<RedisCommand> RedisIdentity::Questions() {
  // Before Redis 7, INFO takes one section at a time.
  return {Hello(), Info("server"), Info("replication")};
}

RedisCommand RedisIdentity::RoleQuestion() const {
  if (role == Role::kUnknown) return {{"PING"}, nullptr};
  return answers_hello ? Hello() : Info("replication");
}

void RedisIdentity::Learn(const RedisAnswer& answer) {
  if (answer.Is(REDIS_REPLY_ARRAY)) {
    answers_hello = true;
    const std::span fields(answer.reply->element, answer.reply->elements);
    for (size_t i = 0; i + 1 < fields.size(); i += 2) {
      LearnField(TextOf(*fields[i]), TextOf(*fields[i + 1]), *this);
    }
  } else if (answer.Is(REDIS_REPLY_STRING)) {
    for (const absl::string_view line : absl::StrSplit(TextOf(*answer.reply), "\r\n")) {
      const std::pair<absl::string_view, absl::string_view> field = absl::StrSplit(line, ':');
      LearnField(field.first, field.second, *this);
      LearnReplica(line, *this);
    }
  }
}

}  // namespace reckv
