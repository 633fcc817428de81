// What a server says about itself. HELLO gives its mode and role, and no ACL can forbid it. INFO
// gives the same where HELLO is missing, and is the only source of the ids and offsets.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "storage/redis/redis_connection.h"

namespace reckv {

struct RedisIdentity {
  enum class Mode : uint8_t { kUnknown, kStandalone, kCluster, kSentinel };
  enum class Role : uint8_t { kUnknown, kPrimary, kReplica };

  // The commands whose answers go to Learn. The caller sets their `done`.
  static std::vector<RedisCommand> Questions();
  // The cheapest of them that has told this server's role, or PING if none has.
  RedisCommand RoleQuestion() const;
  // An error teaches nothing.
  void Learn(const RedisAnswer& answer);

  Mode mode = Mode::kUnknown;
  Role role = Role::kUnknown;
  bool answers_hello = false;
  std::string run_id;          // New at each start of the server. Empty if unknown.
  std::string replication_id;  // New at each promotion. Empty if unknown.
  // How far this server's stream of writes has got, and how far its slowest replica has confirmed
  // it.
  uint64_t written_offset = 0;
  uint64_t confirmed_offset = UINT64_MAX;
};

}  // namespace reckv
