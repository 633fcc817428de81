#pragma once

#include <cstddef>
#include <memory>

#include "storage/io/io_queue.h"
#include "storage/ssd/ssd_files.h"

namespace reckv {

// Asynchronous operations on the slots of one folder. Each folder has its own queue and engine, so
// a disk that hangs holds up no other. Used by one thread, which calls io().Submit() and
// io().Poll() to move things along, and runs nothing else on a slot while it is written, unlisted
// or erased.
class BlockStore {
 public:
  BlockStore(SsdFiles files, std::unique_ptr<IoEngine> engine)
      : files_(std::move(files)), io_(std::move(engine)) {}

  const SsdFiles& files() const { return files_; }
  IoQueue& io() { return io_; }
  const IoQueue& io() const { return io_; }

  // Reads bytes [begin, end) of the slot to the same place in `image`. Nothing is verified.
  // Whole slots that are asked for in ascending order are read together.
  void Read(SlotId slot, std::byte* image, uint64_t begin, uint64_t end, IoCallback done);
  // Stores a sealed image. If the process dies midway, the slot's record says kMixed.
  void Write(SlotId slot, const SlotRecord& record, std::byte* image, IoCallback done);
  // Keeps the slot's block from coming back at the next open.
  void Unlist(SlotId slot, const BlockInfo& info, IoCallback done);
  // Overwrites the slot with zeros. Its record keeps the owner until Vacate.
  void Erase(SlotId slot, IoCallback done);
  // Marks an erased slot as empty. Sync first, or a power cut could keep this and lose the zeros.
  void Vacate(SlotId slot, IoCallback done);
  // Makes everything that has completed survive a power cut.
  void Sync(IoCallback done);
  // Says in both files that every record is right. Sync first, and write nothing afterwards.
  void StampClosed(IoCallback done);

 private:
  void WriteRecord(SlotId slot, const SlotRecord& record, IoCallback done);
  void WriteData(uint64_t offset, std::span<std::byte> bytes, IoCallback done);
  void WriteZeros(uint64_t begin, uint64_t end, IoCallback done);

  SsdFiles files_;
  IoQueue io_;
};

}  // namespace reckv
