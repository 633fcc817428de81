#include "runtime/tiers/ssd/ssd_eraser.h"

#include <deque>
#include <memory>
#include <optional>
#include <utility>

#include "absl/functional/function_ref.h"
#include "runtime/tiers/ssd/folder_tasks.h"

namespace reckv {
namespace {

enum class Pass : uint8_t { kUnlist, kErase, kVacate, kSync, kStamp };
using SlotTest = absl::FunctionRef<bool(SlotState, const TierIndex&, SlotId)>;

constexpr size_t kRequestsInFlight = 32;

// The passes over one folder.
class FolderTask {
 public:
  // Drops and leases the slots that pass `wanted`.
  FolderTask(SsdFolder& folder, std::deque<Pass> passes, std::optional<SlotTest> wanted)
      : folder_(folder),
        context_(folder.context),
        passes_(std::move(passes)),
        wanted_(wanted),
        requests_(folder) {
    TierIndex& index = folder.link.index;
    if (wanted) {
      context_.ForEachSlot(index, [&](SlotId slot) {
        if (!IsWanted(slot)) return;
        slots_.push_back(index.Acquire(slot));
        index.Drop(slot);
        context_.lock.Checkpoint();
      });
    }
    // Even with no slots there is a sync, for the write that may have replaced the owner's bytes.
    if (wanted && slots_.empty()) passes_ = {Pass::kSync};
  }

  const std::optional<Status>& Advance() {
    if (!outcome_) outcome_ = requests_.Failure(blocked_);
    while (!outcome_ && StartPass()) {
      passes_.pop_front();
      next_ = 0;
      if (passes_.empty()) outcome_ = Status();
    }
    // A request that is still in flight has a lease of its own.
    for (; outcome_ && !slots_.empty(); context_.lock.Checkpoint()) {
      slots_.pop_back();
      context_.lock.WakeControl();
    }
    return outcome_;
  }

 private:
  bool IsWanted(SlotId slot) const {
    return (*wanted_)(folder_.states[Index(slot)], folder_.link.index, slot);
  }

  // True once the whole pass has ended.
  bool StartPass() {
    const Pass pass = passes_.front();
    const bool whole_folder = pass == Pass::kSync || pass == Pass::kStamp;
    const size_t requests = whole_folder ? 1 : slots_.size();
    blocked_ = false;
    for (; next_ < requests && requests_.size() < kRequestsInFlight; ++next_) {
      if (whole_folder) {
        Start(pass, {});
        continue;
      }
      Lease& slot = slots_[next_];
      // A write that was under way may have filled it with another user's block.
      if (pass == Pass::kErase && !IsWanted(slot.slot())) {
        slot = {};
        context_.lock.WakeControl();
      }
      if (!slot) continue;
      blocked_ = pass == Pass::kErase && folder_.link.index.leases(slot.slot()) > 1;
      if (blocked_) break;
      Start(pass, slot.Share());
    }
    return next_ == requests && requests_.size() == 0;
  }

  void Start(Pass pass, Lease slot) {
    const auto lease = std::make_shared<Lease>(std::move(slot));
    IoCallback done = requests_.Start(IoOp::kWrite, [&folder = folder_, pass, lease](int error) {
      const uint32_t nth = Index(lease->slot());
      if (error != 0) {
        // The kernel drops what it failed to sync, and the next sync would succeed without it.
        if (pass == Pass::kSync) std::fill(folder.in_doubt.begin(), folder.in_doubt.end(), true);
      } else if (pass == Pass::kUnlist) {
        folder.states[nth] = SlotState::kDropped;
      } else if (pass == Pass::kVacate) {
        folder.states[nth] = SlotState::kEmpty;
        folder.in_doubt[nth] = false;
        folder.link.index.SetInfo(lease->slot(), {});
      }
    });
    BlockStore& store = folder_.store;
    switch (pass) {
      case Pass::kUnlist:
        return store.Unlist(lease->slot(), context_.ToStored(lease->info()), std::move(done));
      case Pass::kErase:
        return store.Erase(lease->slot(), std::move(done));
      case Pass::kVacate:
        return store.Vacate(lease->slot(), std::move(done));
      case Pass::kSync:
        return store.Sync(std::move(done));
      case Pass::kStamp:
        return store.StampClosed(std::move(done));
    }
  }

  SsdFolder& folder_;
  Context& context_;
  std::deque<Pass> passes_;
  const std::optional<SlotTest> wanted_;
  TaskRequests requests_;
  std::deque<Lease> slots_;
  size_t next_ = 0;       // The request of the current pass that starts next.
  bool blocked_ = false;  // Its slot is still being read or written.
  std::optional<Status> outcome_;
};

Status RunPasses(std::span<SsdFolder* const> folders, const std::deque<Pass>& passes,
                 std::optional<SlotTest> wanted) {
  std::deque<FolderTask> tasks;
  for (SsdFolder* folder : folders) tasks.emplace_back(*folder, passes, wanted);
  return RunTasks(folders.front()->context, tasks);
}

}  // namespace

Status SyncFolders(std::span<SsdFolder* const> folders) {
  return RunPasses(folders, {Pass::kSync}, std::nullopt);
}

Status StampFolders(std::span<SsdFolder* const> folders) {
  return RunPasses(folders, {Pass::kSync, Pass::kStamp}, std::nullopt);
}

Status UnlistBlocks(std::span<SsdFolder* const> folders, const Owners& owners) {
  const auto wanted = [&](SlotState state, const TierIndex& index, SlotId slot) {
    return state == SlotState::kBlock && owners.Contains(index.info(slot).owner);
  };
  return RunPasses(folders, {Pass::kUnlist, Pass::kSync}, wanted);
}

Status EraseBlocks(std::span<SsdFolder* const> folders, const Owners& owners,
                   ErasedBlocks& erased) {
  const auto wanted = [&](SlotState state, const TierIndex& index, SlotId slot) {
    const bool owned = state != SlotState::kEmpty && owners.Contains(index.info(slot).owner);
    if (owned) erased.Note(folders.front()->context.ToStored(index.info(slot)));
    return owned || state == SlotState::kMixed;
  };
  return RunPasses(folders, {Pass::kErase, Pass::kSync, Pass::kVacate, Pass::kSync}, wanted);
}

}  // namespace reckv
