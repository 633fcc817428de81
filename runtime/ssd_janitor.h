// The disk work behind Flush, Evict and Forget: syncing, unlisting and erasing slots.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "runtime/stage.h"
#include "runtime/tiers.h"

namespace reckv {

// Some passes over some slots of one folder.
struct Chore {
  enum class Pass : uint8_t { kUnlist, kErase, kVacate, kSync };

  std::optional<Status> outcome;  // Set when it ends, which is in bounded time.

  // The rest is the janitor's own.
  std::vector<Lease> slots;
  std::deque<Pass> passes;
  size_t started = 0;  // Operations of the current pass.
  size_t ended = 0;
  int error = 0;
  std::optional<Time> last_progress;
};

using Chores = std::vector<std::shared_ptr<Chore>>;

class SsdJanitor final : public Stage {
 public:
  // A chore fails if it makes no progress for `patience`.
  SsdJanitor(Tiers& tiers, Duration patience);

  // Each of these gives one chore for each folder. Only Sync passes over those that are out of
  // service, unless all are.
  Chores Sync();
  // Keeps the blocks of `owner`, or all, from coming back at the next open.
  Chores Unlist(std::optional<UserId> owner);
  // Overwrites every slot that may hold bytes of `owner`, once those reading it have finished.
  // No write may be under way, and only one Unlist or Erase at a time.
  Chores Erase(UserId owner);

  bool Prepare(Time now) override;
  Duration Rest(Time now) const override;

 private:
  template <typename Wanted>
  Chores Add(const std::deque<Chore::Pass>& passes, Wanted wanted);
  void Advance(size_t folder, const std::shared_ptr<Chore>& chore, Time now);
  void Start(SsdTier& ssd, const std::shared_ptr<Chore>& chore);

  Tiers& tiers_;
  const Duration patience_;
  std::vector<std::deque<std::shared_ptr<Chore>>> chores_;  // By folder.
};

}  // namespace reckv
