#include "reckv/ssd_folder.h"

#include "absl/container/flat_hash_set.h"
#include "base/status.h"
#include "storage/arena.h"
#include "storage/ssd/folder_tree.h"
#include "storage/ssd/ssd_files.h"

namespace reckv {

Result<std::vector<SsdFolderContents>> ListSsdFolders(const std::filesystem::path& folder) {
  RECKV_ASSIGN_OR_RETURN(const auto paths, CacheFoldersIn(folder));
  std::vector<SsdFolderContents> found;
  for (const std::filesystem::path& path : paths) {
    const Result<SsdFiles> files = SsdFiles::OpenToInspect(path);
    if (files.status().code() == StatusCode::kInvalidArgument) return files.status();
    std::error_code missing;
    const uint64_t bytes = std::filesystem::file_size(path / kDataFileName, missing);
    found.push_back(
        {path, files.ok() ? files->format().geometry().Describe() : "", missing ? 0 : bytes});
  }
  return found;
}

Result<SsdFolderReport> InspectSsdFolder(const std::filesystem::path& folder, bool verify) {
  RECKV_ASSIGN_OR_RETURN(const SsdFiles files, SsdFiles::OpenToInspect(folder));
  SsdFolderReport report = {.format_version = kSsdFormatVersion,
                            .geometry = files.format().geometry().Describe(),
                            .slot_bytes = files.format().image().image_bytes(),
                            .slots = files.Slots()};
  RECKV_ASSIGN_OR_RETURN(const Arena image, Arena::MapForBlocks(verify ? report.slot_bytes : 0));
  absl::flat_hash_set<int64_t> users;
  RECKV_RETURN_IF_ERROR(files.Scan([&](SlotId slot, const SlotRecord& record, bool intact) {
    if (!intact) ++report.damaged_records;
    if (record.state == SlotState::kBlock) {
      ++report.blocks;
      users.insert(record.info.owner);
      if (verify && files.Identify(slot, image.bytes()) != record.info) ++report.corrupt_blocks;
    } else if (record.state != SlotState::kEmpty) {
      ++report.stale_slots;
    }
  }));
  report.users = users.size();
  return report;
}

Result<uint64_t> ClearSsdFolder(const std::filesystem::path& folder) {
  RECKV_ASSIGN_OR_RETURN(const auto paths, CacheFoldersIn(folder));
  if (std::error_code error; !std::filesystem::is_directory(folder, error))
    return FileError("open", folder, error.value());
  std::vector<FolderLock> locks;  // All are taken first, so that a refusal changes nothing.
  for (const std::filesystem::path& path : paths) {
    RECKV_ASSIGN_OR_RETURN(locks.emplace_back(), FolderLock::Take(path));
  }
  RECKV_RETURN_IF_ERROR(RemoveForgetMark(folder));
  uint64_t removed_bytes = 0;
  for (const FolderLock& lock : locks) {
    RECKV_ASSIGN_OR_RETURN(const uint64_t bytes, RemoveCacheFiles(lock));
    removed_bytes += bytes;
  }
  return removed_bytes;
}

}  // namespace reckv
