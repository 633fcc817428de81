// The files of an SSD cache folder, and the blocking work on them that precedes serving.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>

#include "absl/functional/function_ref.h"
#include "reckv/status.h"
#include "storage/io/file.h"
#include "storage/ssd/folder_lock.h"
#include "storage/ssd/ssd_format.h"

namespace reckv {

class SsdFiles {
 public:
  // Locks `folder` and brings it to `slots` slots: creates it, repairs it or resizes it. Refuses a
  // folder of another geometry or a newer format without changing it.
  static Result<SsdFiles> Open(const std::filesystem::path& folder, const Geometry& geometry,
                               uint32_t slots);
  // Takes no lock and changes nothing; the geometry is the folder's own.
  static Result<SsdFiles> OpenToInspect(const std::filesystem::path& folder);
  // In a folder of any geometry that no cache has open, overwrites the slots whose blocks satisfy
  // `matches`, and those whose owner is not certain.
  using BlockTest = absl::FunctionRef<bool(const BlockInfo&)>;
  static Status Erase(const std::filesystem::path& folder, BlockTest matches);

  const std::filesystem::path& folder() const { return lock_.folder(); }
  const SlotFormat& format() const { return format_; }
  const File& index() const { return index_; }
  const File& data() const { return data_; }
  bool direct_io() const { return direct_io_; }
  // Whether its last cache did not close it, so that a record may not name the owner of its slot.
  bool in_doubt() const { return in_doubt_; }
  // Slots that either file has a trace of.
  uint32_t Slots() const;

  // Visits every slot in order. Reads only the index, except where that is damaged: the slot's own
  // content then stands in for its record, and `intact` is false.
  using Visitor = absl::FunctionRef<void(SlotId, const SlotRecord&, bool intact)>;
  Status Scan(Visitor visit) const;
  // Reads a slot into `buffer`, which is one aligned image, and says what intact block it holds.
  std::optional<BlockInfo> Identify(SlotId slot, std::span<std::byte> buffer) const;

 private:
  SsdFiles(const FileHeader& header, FolderLock lock, File index, File data);
  // A null `geometry` takes the folder's own.
  static Result<SsdFiles> Lock(const std::filesystem::path& folder, const Geometry* geometry);

  SlotRecord RecordFromImage(SlotId slot, std::span<std::byte> buffer) const;
  Status WriteRecord(SlotId slot, const SlotRecord& record);
  Status WriteHeaders(uint64_t closing_stamp);
  Status CheckSpace(uint32_t slots) const;
  Status Repair();
  Status MoveBlocksBelow(uint32_t slots);
  Status Resize(uint32_t slots);

  SlotFormat format_;
  FolderLock lock_;
  File index_;
  File data_;
  bool in_doubt_;
  bool direct_io_ = false;
};

}  // namespace reckv
