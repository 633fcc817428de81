// Looking after an SSD cache folder from outside a cache.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "reckv/options.h"
#include "reckv/status.h"
#include "reckv/types.h"

namespace reckv {

struct SsdFolderContents {
  std::filesystem::path path;
  std::string geometry;  // Empty if neither file has an intact header.
  uint64_t bytes = 0;    // Reserved for blocks.
};

// What a folder of ssd_cache_dir holds: an entry for itself if it has a cache's files, and one for
// each `shape-*` subfolder that a server has made. It reads only headers, and changes nothing.
Result<std::vector<SsdFolderContents>> ListSsdFolders(const std::filesystem::path& folder);
// The geometry of a cache that is opened with these. It takes only folders that have the same.
Result<std::string> SsdGeometry(const Options& options, const KvLayout& layout);

struct SsdFolderReport {
  uint32_t format_version = 0;
  std::string geometry;
  uint64_t slot_bytes = 0;
  uint64_t slots = 0;
  uint64_t blocks = 0;           // Slots that a cache would serve.
  uint64_t users = 0;            // Owners of those blocks.
  uint64_t stale_slots = 0;      // Not served, but not yet overwritten.
  uint64_t damaged_records = 0;  // The next open rebuilds them.
  uint64_t corrupt_blocks = 0;   // Counted only with `verify`.
};

// Reads the folder's metadata, and with `verify` checks every block against its checksums. Changes
// nothing. A running cache may share the folder, but what it writes meanwhile can look corrupt.
Result<SsdFolderReport> InspectSsdFolder(const std::filesystem::path& folder, bool verify);

// Removes RecKV's files from a folder and its `shape-*` subfolders, and gives their size in bytes.
// If a cache has any of them open, it fails and removes nothing.
Result<uint64_t> ClearSsdFolder(const std::filesystem::path& folder);

}  // namespace reckv
