#pragma once

#include <span>

#include "absl/container/flat_hash_set.h"
#include "reckv/types.h"

namespace reckv {

// Whose blocks an Evict or a Forget is about. A scan asks it once for each slot.
class Owners {
 public:
  Owners() = default;  // Everyone.
  explicit Owners(std::span<const UserId> users)
      : everyone_(false),
        users_(users.begin(), users.end()),
        first_(users.empty() ? 0 : users[0]) {}

  bool Contains(UserId user) const {
    return everyone_ || (users_.size() == 1 ? user == first_ : users_.contains(user));
  }
  size_t size() const { return users_.size(); }

 private:
  bool everyone_ = true;
  absl::flat_hash_set<UserId> users_;
  UserId first_ = 0;
};

}  // namespace reckv
