#include "reckv/internal/staged_forget.h"

#include <memory>

#include "base/bad_alloc.h"
#include "runtime/cache_core.h"
#include "runtime/maintenance.h"

namespace reckv {

// It gives the stages what KvCache's own calls have.
class StagedForget {
 public:
  template <typename Work>
  static Status Locked(KvCache& cache, const Work& work) {
    return CatchingBadAlloc([&] {
      CacheCore& core = CacheCore::Of(cache);
      const CacheLock::Hold hold(core.lock_);
      work(*core.state_);
      return Status();
    });
  }

  static Status Scrub(KvCache& cache, std::span<const UserId> users) {
    return CatchingBadAlloc([&] {
      CacheCore& core = CacheCore::Of(cache);
      const Owners owners(users);
      const MutexLock one_at_a_time(core.removal_mutex_);
      const CacheLock::Hold hold(core.lock_);
      return ScrubBlocks(*core.state_, owners);
    });
  }
};

Status DropUsers(KvCache& cache, std::span<const UserId> users) {
  return StagedForget::Locked(cache,
                              [&](CacheState& state) RECKV_MAY_YIELD { DropBlocks(state, users); });
}

Status ScrubDroppedBlocks(KvCache& cache, std::span<const UserId> users) {
  return StagedForget::Scrub(cache, users);
}

Status WithholdRemoteBlocks(KvCache& cache, std::span<const UserId> users) {
  return StagedForget::Locked(cache, [&](CacheState& state) RECKV_MAY_YIELD {
    std::shared_ptr<const Owners> owners;
    state.context.lock.WhileUnlocked([&] { owners = std::make_shared<const Owners>(users); });
    for (const std::unique_ptr<LowerTier>& tier : state.tiers->lower) tier->Withhold(owners);
  });
}

Status AwaitRemoteWrites(KvCache& cache) {
  return StagedForget::Locked(cache, [](CacheState& state) RECKV_MAY_YIELD {
    for (const std::unique_ptr<LowerTier>& tier : state.tiers->lower) tier->AwaitWrites();
  });
}

Status AllowRemoteWrites(KvCache& cache, Time until) {
  return StagedForget::Locked(cache, [&](CacheState& state) RECKV_NEEDS_LOCK {
    for (const std::unique_ptr<LowerTier>& tier : state.tiers->lower) tier->AllowWrites(until);
  });
}

Status DistrustEarlierRequests(KvCache& cache) {
  return StagedForget::Locked(cache, [](CacheState& state) RECKV_NEEDS_LOCK {
    state.context.forgotten.ForgetEveryoneUntil(state.context.Now());
  });
}

}  // namespace reckv
