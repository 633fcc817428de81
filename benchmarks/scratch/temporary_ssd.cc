#include "benchmarks/scratch/temporary_ssd.h"

#include <fnmatch.h>
#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cstdlib>
#include <optional>
#include <string>

#include "absl/strings/str_join.h"
#include "base/config/folders.h"
#include "base/log.h"
#include "base/status.h"
#include "base/units.h"
#include "reckv/ssd_folder.h"
#include "storage/ssd/ssd_format.h"

namespace reckv::bench {
namespace {

namespace fs = std::filesystem;

const std::string kFolderPrefix = "flexkv_bench";

// /tmp is often memory, where ssd_hit would measure no disk at all.
Result<std::string> FindDisk(double size_gb) {
  std::optional<std::string> in_memory;
  for (const char* place : std::initializer_list<const char*>{std::getenv("TMPDIR"), "/var/tmp",
                                                              "/tmp", ".", std::getenv("HOME")}) {
    struct statfs disk {};
    if (place == nullptr || std::string_view(place).find(';') != std::string_view::npos ||
        access(place, W_OK | X_OK) != 0 || statfs(place, &disk) != 0 ||
        ToGiB(disk.f_bavail * disk.f_bsize) < size_gb) {
      continue;
    }
    if (disk.f_type != TMPFS_MAGIC && disk.f_type != RAMFS_MAGIC) return std::string(place);
    if (!in_memory) in_memory = place;
  }
  if (!in_memory) {
    return InvalidArgument(
        "the SSD tier needs %g GiB (ssd_cache_gb), which none of $TMPDIR, /var/tmp, /tmp, . and "
        "$HOME can take; name a folder with --ssd-cache-dir, or ask for less",
        size_gb);
  }
  LogWarning("found no disk, so the SSD tier is memory, in %s; name a disk with --ssd-cache-dir",
             *in_memory);
  return *in_memory;
}

// A run that was killed leaves its folder. A live run's has no data file yet, or is locked.
void RemoveAbandonedFolders(const fs::path& parent) {
  std::error_code error;
  for (fs::directory_iterator entry(parent, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    const fs::path& folder = entry->path();
    std::error_code ignored;
    if (fnmatch((kFolderPrefix + "-??????").c_str(), folder.filename().c_str(), 0) == 0 &&
        !entry->is_symlink(ignored) && fs::exists(folder / kDataFileName, ignored) &&
        ClearSsdFolder(folder).ok()) {
      fs::remove(folder, ignored);
    }
  }
}

}  // namespace

Result<std::vector<cli::TemporaryFolder>> MakeTemporarySsd(Options& options) {
  std::vector<std::string> parents = SplitFolders(options.ssd_cache_dir);
  if (parents.empty()) {
    RECKV_ASSIGN_OR_RETURN(parents.emplace_back(), FindDisk(options.ssd_cache_gb));
  }
  std::vector<cli::TemporaryFolder> folders;
  std::vector<std::string> names;
  for (const std::string& parent : parents) {
    std::error_code reported_below;
    fs::create_directories(parent, reported_below);
    RemoveAbandonedFolders(parent);
    Result<cli::TemporaryFolder> folder = cli::TemporaryFolder::Create(parent, kFolderPrefix);
    if (!folder.ok()) return folder.status().At("ssd_cache_dir");
    names.push_back(folder->path());
    folders.push_back(*std::move(folder));
  }
  options.ssd_cache_dir = absl::StrJoin(names, ";");
  return folders;
}

}  // namespace reckv::bench
