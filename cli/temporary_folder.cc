#include "cli/temporary_folder.h"

#include <cerrno>
#include <cstdlib>
#include <mutex>
#include <set>
#include <string>

#include "cli/wording.h"

namespace reckv::cli {
namespace {

namespace fs = std::filesystem;

struct Registry {
  std::mutex mutex;
  std::set<fs::path> folders;
};

// Never destroyed: a signal may come while the process exits.
Registry& TheRegistry() {
  static auto* const registry = new Registry;
  return *registry;
}

// After a signal, other threads may still be adding files.
void Remove(const fs::path& folder) {
  constexpr int kAttempts = 10;
  std::error_code error;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    fs::remove_all(folder, error);
    if (!error) return;
  }
}

}  // namespace

Result<TemporaryFolder> TemporaryFolder::Create(const fs::path& parent, std::string_view prefix) {
  std::string name = parent / (std::string(prefix) + "-XXXXXX");
  Registry& registry = TheRegistry();
  const std::lock_guard lock(registry.mutex);
  if (mkdtemp(name.data()) == nullptr) {
    const std::string reason = std::generic_category().message(errno);
    return BadInput("cannot create a folder in " + parent.string() + ": " + reason +
                    "; name a folder that you may write to");
  }
  registry.folders.insert(name);
  return TemporaryFolder(name);
}

TemporaryFolder::~TemporaryFolder() {
  if (path_.empty()) return;
  Registry& registry = TheRegistry();
  const std::lock_guard lock(registry.mutex);
  Remove(path_);
  registry.folders.erase(path_);
}

void TemporaryFolder::RemoveAllForExit() {
  Registry& registry = TheRegistry();
  registry.mutex.lock();
  for (const fs::path& folder : registry.folders) Remove(folder);
}

}  // namespace reckv::cli
