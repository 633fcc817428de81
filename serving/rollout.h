// Moves a model's users to a new version without a rush of misses. docs/release.md has the rules.
#pragma once

#include <cstdint>
#include <span>

#include "absl/container/btree_map.h"
#include "base/mutex.h"
#include "base/time.h"
#include "reckv/engine.h"

namespace reckv::serving {

// It remembers who has moved, so keep one for as long as any old version answers. Any thread may
// use it. Its calls may throw std::bad_alloc.
class Rollout {
 public:
  struct Version {
    Engine* engine;
    uint64_t serial;  // Higher for each newer version.
  };

  // Once so many have moved, everyone does.
  static constexpr size_t kMaxMovedUsers = size_t{1} << 23;

  // Gives the index of the one version that answers all of `requests`. The last of `versions` is
  // the newest. Unless that is the one, it warms their histories in its spare time.
  size_t Route(std::span<const Version> versions, std::span<const Request> requests, Time arrived);
  // Announces the request to the version that would answer it now, and warms the newest. It moves
  // nobody.
  Status Prefetch(std::span<const Version> versions, Request request, Time arrived);

 private:
  size_t Choose(std::span<const Version> versions, std::span<const Request> requests);

  Mutex mutex_;
  // The newest version that has answered each user, if that was not the oldest. A tree never stalls
  // to rehash.
  absl::btree_map<UserId, uint64_t> moved_to_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace reckv::serving
