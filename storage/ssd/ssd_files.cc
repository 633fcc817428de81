#include "storage/ssd/ssd_files.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "base/log.h"
#include "base/status.h"
#include "base/units.h"
#include "storage/arena.h"
#include "storage/ssd/folder_tree.h"

namespace reckv {
namespace {

namespace fs = std::filesystem;

constexpr uint32_t kRecordsPerChunk = 4096;

// The first intact header of the two. It has a closing stamp only if both have the same.
Result<std::optional<FileHeader>> StoredHeaderOf(const fs::path& folder, const File& index,
                                                 const File& data) {
  std::vector<FileHeader> intact;
  for (const File* file : {&index, &data}) {
    std::array<std::byte, kFileHeaderBytes> bytes{};
    if (!file->Read(0, bytes).ok()) continue;
    const Result<std::optional<FileHeader>> header = DecodeFileHeader(bytes);
    if (!header.ok()) return header.status().At(FolderName(folder));
    if (*header) intact.push_back(**header);
  }
  if (intact.empty()) return std::optional<FileHeader>();
  if (intact.size() < 2 || intact[0].closing_stamp != intact[1].closing_stamp)
    intact[0].closing_stamp = 0;
  return std::optional(intact[0]);
}

// A server's subfolders take all of ssd_cache_gb, so a new cache beside them would take it twice.
Status CheckNoSubfolders(const fs::path& folder) {
  RECKV_ASSIGN_OR_RETURN(const std::vector<fs::path> folders, CacheFoldersIn(folder));
  if (folders.empty() || folders.back() == folder) return {};
  return InvalidArgument(
      "%s is divided among the shapes of a server's models; name another ssd_cache_dir, empty it "
      "with 'reckv clear', or to forget users set ssd_cache_gb to 0",
      FolderName(folder));
}

Result<File> OpenPrivate(const fs::path& path) {
  RECKV_ASSIGN_OR_RETURN(File file, File::Open(path, O_RDWR | O_CREAT));
  fchmod(file.fd(), S_IRUSR | S_IWUSR);  // A copied folder may have come with wider rights.
  return file;
}

Result<File> OpenIfPresent(const fs::path& path) {
  std::error_code error;
  if (!fs::exists(path, error) && !error) return File();
  return File::Open(path, O_RDONLY | O_NONBLOCK);
}

}  // namespace

SsdFiles::SsdFiles(const FileHeader& header, FolderLock lock, File index, File data)
    : format_(header.geometry),
      lock_(std::move(lock)),
      index_(std::move(index)),
      data_(std::move(data)),
      in_doubt_(header.closing_stamp == 0 && data_.Size() > kFileHeaderBytes) {}

Result<SsdFiles> SsdFiles::Lock(const fs::path& folder, const Geometry* geometry) {
  RECKV_ASSIGN_OR_RETURN(FolderLock lock, FolderLock::Take(folder));
  RECKV_ASSIGN_OR_RETURN(File index, OpenPrivate(folder / kIndexFileName));
  RECKV_ASSIGN_OR_RETURN(File data, OpenPrivate(folder / kDataFileName));

  RECKV_ASSIGN_OR_RETURN(const auto stored, StoredHeaderOf(folder, index, data));
  if (!stored && geometry == nullptr) {
    return Unavailable("%s has no intact header; empty it with 'reckv clear'", FolderName(folder));
  }
  if (stored && geometry != nullptr && stored->geometry != *geometry) {
    return InvalidArgument(
        "%s holds blocks of [%s], but this cache has [%s]; name another ssd_cache_dir, or empty "
        "it with 'reckv clear'",
        FolderName(folder), stored->geometry.Describe(), geometry->Describe());
  }
  return SsdFiles(stored ? *stored : FileHeader{*geometry}, std::move(lock), std::move(index),
                  std::move(data));
}

Result<SsdFiles> SsdFiles::Open(const fs::path& folder, const Geometry& geometry, uint32_t slots) {
  RECKV_RETURN_IF_ERROR(CreatePrivateFolder(folder));
  RECKV_ASSIGN_OR_RETURN(SsdFiles files, Lock(folder, &geometry));
  if (files.data_.Size() == 0) RECKV_RETURN_IF_ERROR(CheckNoSubfolders(folder));
  RECKV_RETURN_IF_ERROR(files.CheckSpace(slots));
  // Only a server that follows the list can vouch for what is stored from now on.
  RECKV_RETURN_IF_ERROR(RemoveForgetMark(folder));
  RECKV_RETURN_IF_ERROR(files.Repair());
  files.direct_io_ = files.data_.TryDirectIo();
  if (!files.direct_io_) {
    LogWarning("%s does not take O_DIRECT; its I/O goes through the page cache",
               FolderName(folder));
  }
  RECKV_RETURN_IF_ERROR(files.MoveBlocksBelow(slots));
  RECKV_RETURN_IF_ERROR(files.Resize(slots));
  return files;
}

Result<SsdFiles> SsdFiles::OpenToInspect(const fs::path& folder) {
  RECKV_ASSIGN_OR_RETURN(File index, OpenIfPresent(folder / kIndexFileName));
  RECKV_ASSIGN_OR_RETURN(File data, OpenIfPresent(folder / kDataFileName));
  if (!index.is_open() && !data.is_open()) {
    return InvalidArgument("'%s' has no %s or %s; name a folder that was an ssd_cache_dir",
                           folder.string(), kIndexFileName, kDataFileName);
  }
  RECKV_ASSIGN_OR_RETURN(const auto stored, StoredHeaderOf(folder, index, data));
  if (!stored) {
    return Unavailable("%s has no intact header; opening it as a cache repairs it",
                       FolderName(folder));
  }
  return SsdFiles(*stored, FolderLock(), std::move(index), std::move(data));
}

Status SsdFiles::Erase(const fs::path& folder, BlockTest matches) {
  std::error_code error;
  const uint64_t data_bytes = fs::file_size(folder / kDataFileName, error);
  // A cache that has the folder open may be about to fill it.
  if (error ? error == std::errc::no_such_file_or_directory : data_bytes <= kFileHeaderBytes)
    return FolderLock::Take(folder).status();

  RECKV_ASSIGN_OR_RETURN(SsdFiles files, Lock(folder, nullptr));
  files.data_.TryDirectIo();
  const SlotFormat& format = files.format_;
  // A header may claim slots far larger than the whole file, and must not cost their size.
  const uint64_t image_bytes = format.image().image_bytes();
  if (image_bytes > data_bytes) {
    return Unavailable("%s is cut short; empty it with 'reckv clear'", FolderName(folder));
  }
  RECKV_ASSIGN_OR_RETURN(const Arena image, Arena::MapForBlocks(image_bytes));
  std::vector<SlotId> slots;
  RECKV_RETURN_IF_ERROR(files.Scan([&](SlotId slot, SlotRecord record, bool /*intact*/) {
    const uint64_t offset = format.ImageOffset(slot);
    if (files.in_doubt_ && record.state != SlotState::kMixed &&
        !files.data_.IsHole(offset, image_bytes)) {
      record = files.data_.Read(offset, image.bytes()).ok() ? format.Checked(record, image.bytes())
                                                            : SlotRecord{SlotState::kMixed};
    }
    if (record.state == SlotState::kEmpty) return;
    if (matches(record.info) || record.state == SlotState::kMixed) slots.push_back(slot);
  }));

  // A record keeps its owner until the zeros are safe, or a power cut could lose only those.
  std::ranges::fill(image.bytes(), std::byte{0});
  for (const SlotId slot : slots)
    RECKV_RETURN_IF_ERROR(files.data_.Write(format.ImageOffset(slot), image.bytes()));
  RECKV_RETURN_IF_ERROR(files.data_.Sync());
  for (const SlotId slot : slots) RECKV_RETURN_IF_ERROR(files.WriteRecord(slot, {}));
  RECKV_RETURN_IF_ERROR(files.index_.Sync());
  return files.in_doubt_ ? files.WriteHeaders(NewClosingStamp()) : Status();
}

uint32_t SsdFiles::Slots() const {
  const auto count = [](const File& file, uint64_t each) {
    return DivCeil(std::max(file.Size(), kFileHeaderBytes) - kFileHeaderBytes, each);
  };
  return std::min<uint64_t>(
      std::max(count(index_, kRecordBytes), count(data_, format_.image().image_bytes())),
      kMaxSlots);
}

Status SsdFiles::Scan(Visitor visit) const {
  const uint64_t data_end = data_.Size();
  // A header may claim slots far larger than the whole file, and must not cost their size.
  RECKV_ASSIGN_OR_RETURN(const Arena image,
                         Arena::MapForBlocks(std::min(format_.image().image_bytes(), data_end)));
  const uint32_t slots = Slots();
  std::vector<RecordBytes> chunk(std::min(slots, kRecordsPerChunk));
  for (uint32_t i = 0; i < slots; ++i) {
    const SlotId slot{i};
    if (i % kRecordsPerChunk == 0 &&
        !index_.Read(SlotFormat::RecordOffset(slot), std::as_writable_bytes(std::span(chunk)))
             .ok()) {
      std::ranges::fill(chunk, RecordBytes{});  // Unreadable records count as damaged ones.
    }
    const std::optional<SlotRecord> stored = format_.Decode(slot, chunk[i % kRecordsPerChunk]);
    SlotRecord record = stored ? *stored : RecordFromImage(slot, image.bytes());
    if (format_.ImageOffset(slot) >= data_end) {
      record = {};
    } else if (format_.ImageOffset(SlotId{i + 1}) > data_end && record.state == SlotState::kBlock) {
      record.state = SlotState::kDropped;
    }
    visit(slot, record, stored == record);
  }
  return {};
}

std::optional<BlockInfo> SsdFiles::Identify(SlotId slot, std::span<std::byte> buffer) const {
  if (buffer.size() < format_.image().image_bytes() ||
      !data_.Read(format_.ImageOffset(slot), buffer).ok()) {
    return std::nullopt;
  }
  return format_.image().Identify(buffer.data());
}

// The header alone will not do: behind it could lie the rest of another user's block.
SlotRecord SsdFiles::RecordFromImage(SlotId slot, std::span<std::byte> buffer) const {
  if (data_.IsHole(format_.ImageOffset(slot), buffer.size())) return {};
  if (const std::optional<BlockInfo> info = Identify(slot, buffer)) {
    return {.state = SlotState::kBlock, .info = *info};
  }
  return {.state = SlotState::kMixed};
}

Status SsdFiles::WriteRecord(SlotId slot, const SlotRecord& record) {
  return index_.Write(SlotFormat::RecordOffset(slot), format_.Encode(slot, record));
}

Status SsdFiles::CheckSpace(uint32_t slots) const {
  // Growing a file past this limit would not fail, but kill the process.
  if (rlimit limit{};
      getrlimit(RLIMIT_FSIZE, &limit) == 0 && format_.ImageOffset(SlotId{slots}) > limit.rlim_cur) {
    return InvalidArgument(
        "%s needs a file of %.3g GiB, but this process may write only %.3g GiB to one; lower "
        "ssd_cache_gb or raise 'ulimit -f'",
        FolderName(folder()), ToGiB(format_.ImageOffset(SlotId{slots})), ToGiB(limit.rlim_cur));
  }
  const uint64_t wanted =
      format_.ImageOffset(SlotId{slots}) + SlotFormat::RecordOffset(SlotId{slots});
  return CheckRoom(folder(), wanted, data_.Size() + index_.Size());
}

Status SsdFiles::WriteHeaders(uint64_t closing_stamp) {
  alignas(kSectorBytes) std::array<std::byte, kFileHeaderBytes> header{};
  EncodeFileHeader({format_.geometry(), closing_stamp}, header);
  RECKV_RETURN_IF_ERROR(index_.Write(0, header));
  return data_.Write(0, header);
}

Status SsdFiles::Repair() {
  RECKV_RETURN_IF_ERROR(WriteHeaders(/*closing_stamp=*/0));
  RECKV_RETURN_IF_ERROR(data_.Sync());  // The stamp must be gone before any slot changes.

  Status written;
  uint32_t repaired = 0;
  RECKV_RETURN_IF_ERROR(Scan([&](SlotId slot, const SlotRecord& record, bool intact) {
    if (intact || !written.ok()) return;
    written = WriteRecord(slot, record);
    ++repaired;
  }));
  if (repaired > 0) {
    LogWarning("%s was damaged; rebuilt the records of %d slots", FolderName(folder()), repaired);
  }
  return written;
}

// Before a folder shrinks, the newest blocks beyond the cut move into the vacant slots before it.
Status SsdFiles::MoveBlocksBelow(uint32_t slots) {
  if (Slots() <= slots) return {};
  std::vector<SlotId> vacant;
  std::vector<std::pair<SlotId, SlotRecord>> beyond;
  RECKV_RETURN_IF_ERROR(Scan([&](SlotId slot, const SlotRecord& record, bool /*intact*/) {
    const bool used = record.state == SlotState::kBlock;
    if (Index(slot) < slots && !used) vacant.push_back(slot);
    if (Index(slot) >= slots && used && !vacant.empty()) beyond.emplace_back(slot, record);
  }));
  std::ranges::sort(beyond, std::greater(), [](const auto& old) { return old.second.sequence; });

  RECKV_ASSIGN_OR_RETURN(const Arena image, Arena::MapForBlocks(format_.image().image_bytes()));
  for (const auto& [from, record] : beyond) {
    if (vacant.empty()) break;
    if (!data_.Read(format_.ImageOffset(from), image.bytes()).ok()) continue;
    RECKV_RETURN_IF_ERROR(WriteRecord(vacant.back(), {.state = SlotState::kMixed}));
    RECKV_RETURN_IF_ERROR(data_.Write(format_.ImageOffset(vacant.back()), image.bytes()));
    RECKV_RETURN_IF_ERROR(WriteRecord(vacant.back(), record));
    vacant.pop_back();
  }
  return {};
}

// Empty slots get real records, so that zeroed ones show as damage. They are written before the
// data file grows and cut after it shrinks: at no moment does a slot lack its record.
Status SsdFiles::Resize(uint32_t slots) {
  const uint32_t old_slots = Slots();
  std::vector<RecordBytes> chunk;
  for (uint32_t first = old_slots; first < slots; first += kRecordsPerChunk) {
    chunk.resize(std::min(kRecordsPerChunk, slots - first));
    for (uint32_t i = 0; i < chunk.size(); ++i) chunk[i] = format_.Encode(SlotId{first + i}, {});
    RECKV_RETURN_IF_ERROR(
        index_.Write(SlotFormat::RecordOffset(SlotId{first}), std::as_bytes(std::span(chunk))));
  }
  RECKV_RETURN_IF_ERROR(data_.Reserve(format_.ImageOffset(SlotId{slots})));
  RECKV_RETURN_IF_ERROR(index_.Reserve(SlotFormat::RecordOffset(SlotId{slots})));
  // Flush syncs the files; the names of new ones are in the folder.
  return old_slots == 0 ? lock_.SyncFolder() : Status();
}

}  // namespace reckv
