// The requests of a batch that have the same history, which is then computed or loaded once.
#pragma once

#include <span>
#include <vector>

#include "hstu/input/prepared_request.h"

namespace reckv {

struct HistoryGroup {
  // The first member's user owns the blocks that the group adds.
  PreparedRequest& first() const { return *members.front(); }
  size_t candidates() const;

  std::vector<PreparedRequest*> members;  // They are in the batch's order, and never none.
};

// If there is a `cache` that keeps each user's blocks private, no group has two users.
std::vector<HistoryGroup> GroupByHistory(std::span<PreparedRequest> batch, const KvCache* cache);

}  // namespace reckv
