#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <span>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "reckv/types.h"
#include "storage/block_image.h"

namespace reckv {

// What one Forget has found, so that a block with copies in several tiers counts once.
class ErasedBlocks {
 public:
  // Takes a block as it is stored. The blank one of a slot with unknown bytes does not count.
  void Note(const BlockInfo& stored) {
    if (stored.history_length > 0) blocks_.emplace_back(stored.owner, stored.key.low);
  }

  // Gives how many different blocks have been noted since the last call.
  uint64_t CountNew() {
    std::ranges::sort(blocks_);
    blocks_.erase(std::unique(blocks_.begin(), blocks_.end()), blocks_.end());
    return blocks_.size() - std::exchange(counted_, blocks_.size());
  }

  // Adds to each entry of `counts` the counted blocks of the user in the same place. A user who is
  // listed twice gets them the first time.
  void AddByUser(std::span<const UserId> users, std::span<uint64_t> counts) const {
    absl::flat_hash_map<UserId, uint64_t> by_user;
    for (const auto& [user, key] : blocks_) ++by_user[user];
    for (size_t i = 0; i < counts.size(); ++i) {
      if (const auto own = by_user.extract(users[i])) counts[i] += own.mapped();
    }
  }

 private:
  // Owners and halves of keys. A deque never pauses to copy itself, which matters under the lock.
  std::deque<std::pair<UserId, uint64_t>> blocks_;
  size_t counted_ = 0;
};

}  // namespace reckv
