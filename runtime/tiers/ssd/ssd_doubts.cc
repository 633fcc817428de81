#include <algorithm>
#include <vector>

#include "base/units.h"
#include "runtime/tiers/ssd/folder_tasks.h"
#include "runtime/tiers/ssd/ssd_eraser.h"
#include "storage/arena.h"

namespace reckv {
namespace {

// Checks one folder, a few slots at a time, so that steps' reads find little ahead of them.
class DoubtCheck {
 public:
  DoubtCheck(SsdFolder& folder, const Owners& owners, ErasedBlocks& erased)
      : folder_(folder),
        owners_(owners),
        erased_(erased),
        image_bytes_(folder.context.image().image_bytes()),
        chunk_slots_(std::clamp<uint64_t>(8 * kMiB / image_bytes_, 1, 64)),
        requests_(folder) {}

  const std::optional<Status>& Advance() RECKV_MAY_YIELD {
    if (!outcome_) outcome_ = requests_.Failure(/*blocked=*/false);
    while (!outcome_ && requests_.size() == 0) {
      VerifyChunk();
      LeaseChunk();
      if (chunk_->slots.empty()) return outcome_ = Status();
      if (Status started = ReadChunk(); !started.ok()) outcome_ = std::move(started);
    }
    return outcome_;
  }

 private:
  struct Slot {
    Lease lease;
    SlotRecord record;
    bool hole = false;
    bool unreadable = false;
  };
  // Shared with the reads, which may outlive a check that has failed.
  struct Chunk {
    Arena images;
    std::vector<Slot> slots;
  };

  std::span<std::byte> ImageOf(size_t nth) const {
    return chunk_->images.bytes().subspan(nth * image_bytes_, image_bytes_);
  }

  void LeaseChunk() RECKV_MAY_YIELD {
    constexpr uint32_t kSlotsPerBlock = 64;  // Looking at so many is like handling one block.
    TierIndex& index = folder_.link.index;
    while (chunk_->slots.size() < chunk_slots_ && next_ < index.capacity()) {
      if (next_ % kSlotsPerBlock == 0) folder_.context.lock.Checkpoint();
      const SlotId slot{next_++};
      if (!folder_.in_doubt[Index(slot)]) continue;
      const SlotState state = folder_.states[Index(slot)];
      if (state != SlotState::kMixed)
        chunk_->slots.push_back({index.Acquire(slot), {state, index.info(slot)}});
    }
  }

  Status ReadChunk() RECKV_MAY_YIELD {
    const SsdFiles& files = folder_.store.files();
    Result<Arena> images = std::move(chunk_->images);
    folder_.context.lock.WhileUnlocked([&] {
      if (images->size() == 0) images = Arena::MapForBlocks(chunk_slots_ * image_bytes_);
      for (Slot& slot : chunk_->slots)
        slot.hole =
            files.data().IsHole(files.format().ImageOffset(slot.lease.slot()), image_bytes_);
    });
    RECKV_ASSIGN_OR_RETURN(chunk_->images, std::move(images));
    for (size_t i = 0; i < chunk_->slots.size(); ++i) {
      if (chunk_->slots[i].hole) continue;
      const auto note = [chunk = chunk_, i](int error) { chunk->slots[i].unreadable = error != 0; };
      folder_.store.Read(chunk_->slots[i].lease.slot(), ImageOf(i).data(), 0, image_bytes_,
                         requests_.Start(IoOp::kRead, note));
    }
    return {};
  }

  void VerifyChunk() RECKV_MAY_YIELD {
    if (chunk_->slots.empty()) return;
    Context& context = folder_.context;
    context.lock.WhileUnlocked([&] {
      for (size_t i = 0; i < chunk_->slots.size(); ++i) {
        Slot& slot = chunk_->slots[i];
        if (slot.hole) continue;
        slot.record = slot.unreadable
                          ? SlotRecord{SlotState::kMixed}
                          : folder_.store.files().format().Checked(slot.record, ImageOf(i));
      }
    });
    for (const Slot& checked : chunk_->slots) {
      const SlotId slot = checked.lease.slot();
      // One that fails stays in doubt until it is erased, since its record is still wrong.
      folder_.in_doubt[Index(slot)] = checked.record.state == SlotState::kMixed;
      if (!folder_.in_doubt[Index(slot)]) continue;
      folder_.link.index.Drop(slot);
      if (owners_.Contains(checked.record.info.owner)) erased_.Note(checked.record.info);
      folder_.states[Index(slot)] = SlotState::kMixed;
    }
    chunk_->slots.clear();
    context.lock.WakeControl();
  }

  SsdFolder& folder_;
  const Owners& owners_;
  ErasedBlocks& erased_;
  const uint64_t image_bytes_;
  const size_t chunk_slots_;
  TaskRequests requests_;
  uint32_t next_ = 0;
  const std::shared_ptr<Chunk> chunk_ = std::make_shared<Chunk>();
  std::optional<Status> outcome_;
};

}  // namespace

Status CheckSlotsInDoubt(std::span<SsdFolder* const> folders, const Owners& owners,
                         ErasedBlocks& erased) {
  std::deque<DoubtCheck> checks;
  for (SsdFolder* folder : folders) checks.emplace_back(*folder, owners, erased);
  return RunTasks(folders.front()->context, checks);
}

}  // namespace reckv
