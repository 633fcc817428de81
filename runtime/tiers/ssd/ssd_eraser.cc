#include "runtime/tiers/ssd/ssd_eraser.h"

#include <deque>
#include <memory>
#include <optional>
#include <utility>

#include "absl/functional/function_ref.h"
#include "runtime/tiers/ssd/folder_tasks.h"

namespace reckv {
namespace {

enum class Phase : uint8_t { kUnlist, kErase, kVacate, kSync, kStamp };
using SlotTest = absl::FunctionRef<bool(SlotState, const TierIndex&, SlotId)>;

constexpr size_t kRequestsInFlight = 32;

// The phases that one folder goes through.
class FolderTask {
 public:
  FolderTask(SsdFolder& folder, std::deque<Phase> phases, std::optional<SlotTest> wanted)
      : folder_(folder),
        context_(folder.context),
        phases_(std::move(phases)),
        wanted_(wanted),
        requests_(folder) {}

  // Drops and leases the slots that satisfy `wanted`.
  void LeaseSlots() RECKV_MAY_YIELD {
    TierIndex& index = folder_.link.index;
    context_.ForEachSlot(index, [&](SlotId slot) RECKV_MAY_YIELD {
      if (!IsWanted(slot)) return;
      slots_.push_back(index.Acquire(slot));
      index.Drop(slot);
      context_.lock.Checkpoint();
    });
    // Even with no slots there is a sync, for the write that may have replaced the owner's bytes.
    if (slots_.empty()) phases_ = {Phase::kSync};
  }

  const std::optional<Status>& Advance() RECKV_MAY_YIELD {
    if (!outcome_) outcome_ = requests_.Failure(blocked_);
    while (!outcome_ && StartPhase()) {
      phases_.pop_front();
      next_ = 0;
      if (phases_.empty()) outcome_ = Status();
    }
    // A request that is still in flight has a lease of its own.
    for (; outcome_ && !slots_.empty(); context_.lock.Checkpoint()) {
      slots_.pop_back();
      context_.lock.WakeControl();
    }
    return outcome_;
  }

 private:
  bool IsWanted(SlotId slot) const RECKV_NEEDS_LOCK {
    return (*wanted_)(folder_.states[Index(slot)], folder_.link.index, slot);
  }

  // True once the whole phase has ended.
  bool StartPhase() RECKV_NEEDS_LOCK {
    const Phase phase = phases_.front();
    const bool whole_folder = phase == Phase::kSync || phase == Phase::kStamp;
    const size_t requests = whole_folder ? 1 : slots_.size();
    blocked_ = false;
    for (; next_ < requests && requests_.size() < kRequestsInFlight; ++next_) {
      if (whole_folder) {
        Start(phase, {});
        continue;
      }
      Lease& slot = slots_[next_];
      // A write that was under way may have filled it with another user's block.
      if (phase == Phase::kErase && !IsWanted(slot.slot())) {
        slot = {};
        context_.lock.WakeControl();
      }
      if (!slot) continue;
      blocked_ = phase == Phase::kErase && folder_.link.index.leases(slot.slot()) > 1;
      if (blocked_) break;
      Start(phase, slot.Share());
    }
    return next_ == requests && requests_.size() == 0;
  }

  void Start(Phase phase, Lease slot) RECKV_NEEDS_LOCK {
    const auto lease = std::make_shared<Lease>(std::move(slot));
    auto ended = [&folder = folder_, phase, lease](int error) RECKV_NEEDS_LOCK {
      const uint32_t nth = Index(lease->slot());
      if (error != 0) {
        // The kernel drops what it failed to sync, and the next sync would succeed without it.
        if (phase == Phase::kSync) std::fill(folder.in_doubt.begin(), folder.in_doubt.end(), true);
      } else if (phase == Phase::kUnlist) {
        folder.states[nth] = SlotState::kDropped;
      } else if (phase == Phase::kVacate) {
        folder.states[nth] = SlotState::kEmpty;
        folder.in_doubt[nth] = false;
        folder.link.index.SetInfo(lease->slot(), {});
      }
    };
    IoCallback done = requests_.Start(IoOp::kWrite, std::move(ended));
    BlockStore& store = folder_.store;
    switch (phase) {
      case Phase::kUnlist:
        return store.Unlist(lease->slot(), context_.ToStored(lease->info()), std::move(done));
      case Phase::kErase:
        return store.Erase(lease->slot(), std::move(done));
      case Phase::kVacate:
        return store.Vacate(lease->slot(), std::move(done));
      case Phase::kSync:
        return store.Sync(std::move(done));
      case Phase::kStamp:
        return store.StampClosed(std::move(done));
    }
  }

  SsdFolder& folder_;
  Context& context_;
  std::deque<Phase> phases_;
  const std::optional<SlotTest> wanted_;
  TaskRequests requests_;
  std::deque<Lease> slots_;
  size_t next_ = 0;       // The request of the current phase that starts next.
  bool blocked_ = false;  // The next request's slot is still being read or written.
  std::optional<Status> outcome_;
};

Status RunPhases(std::span<SsdFolder* const> folders, const std::deque<Phase>& phases,
                 std::optional<SlotTest> wanted) RECKV_MAY_YIELD {
  std::deque<FolderTask> tasks;
  for (SsdFolder* folder : folders) {
    FolderTask& task = tasks.emplace_back(*folder, phases, wanted);
    if (wanted) task.LeaseSlots();
  }
  return RunTasks(folders.front()->context, tasks);
}

}  // namespace

Status SyncFolders(std::span<SsdFolder* const> folders) {
  return RunPhases(folders, {Phase::kSync}, std::nullopt);
}

Status StampFolders(std::span<SsdFolder* const> folders) {
  return RunPhases(folders, {Phase::kSync, Phase::kStamp}, std::nullopt);
}

Status UnlistBlocks(std::span<SsdFolder* const> folders, const Owners& owners) {
  const auto wanted = [&](SlotState state, const TierIndex& index, SlotId slot) {
    return state == SlotState::kBlock && owners.Contains(index.info(slot).owner);
  };
  return RunPhases(folders, {Phase::kUnlist, Phase::kSync}, wanted);
}

Status EraseBlocks(std::span<SsdFolder* const> folders, const Owners& owners,
                   ErasedBlocks& erased) {
  const auto wanted = [&](SlotState state, const TierIndex& index, SlotId slot) {
    if (index.listed(slot)) return false;
    const bool owned = state != SlotState::kEmpty && owners.Contains(index.info(slot).owner);
    if (owned) erased.Note(folders.front()->context.ToStored(index.info(slot)));
    return owned || state == SlotState::kMixed;
  };
  return RunPhases(folders, {Phase::kErase, Phase::kSync, Phase::kVacate, Phase::kSync}, wanted);
}

}  // namespace reckv
