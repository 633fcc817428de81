// Reads what a cluster's nodes say about its slots. `asked` is the node that said it.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "storage/redis/redis_connection.h"

namespace reckv {

inline constexpr size_t kRedisSlots = 16384;

struct SlotRange {
  size_t first;
  size_t last;
  Endpoint master;
};

// From CLUSTER SLOTS. Entries that make no sense are left out.
std::vector<SlotRange> ParseSlotMap(const redisReply& reply, const Endpoint& asked);

struct Redirection {
  Endpoint target;
  bool permanent = false;  // MOVED holds from now on, and ASK for one command.
};

// Nothing if `error` is of another kind.
std::optional<Redirection> ParseRedirection(absl::string_view error, const Endpoint& asked);

// The slots as one master sees them.
struct SlotView {
  std::string id;
  std::string epoch;  // Changes whenever it gains a slot.
  size_t own_slots = 0;
  std::map<std::string, std::string> ranges_by_owner;

  bool operator==(const SlotView&) const = default;
};

// From CLUSTER NODES. Nothing if a slot is on its way to another node.
std::optional<SlotView> ParseSlotView(absl::string_view nodes);

}  // namespace reckv
