// Looking after an SSD cache folder from outside a cache.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "reckv/status.h"

namespace reckv {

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

// Removes RecKV's files from a folder that no cache has open, and gives their size in bytes.
Result<uint64_t> ClearSsdFolder(const std::filesystem::path& folder);

}  // namespace reckv
