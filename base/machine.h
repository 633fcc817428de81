// What this process may use of the machine, container limits included.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace reckv {

int UsableCores();

// Memory that can be taken now without swapping or meeting the out-of-memory killer.
uint64_t AvailableMemoryBytes();

// The tightest limits of this process's control groups, of version 1 or 2, and their ancestors.
// `root` is the folder that holds proc and sys.
std::optional<uint64_t> GroupCores(const std::filesystem::path& root);
std::optional<uint64_t> GroupFreeBytes(const std::filesystem::path& root);

}  // namespace reckv
