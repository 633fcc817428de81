#include "cli/temporary_folder.h"

#include <cerrno>
#include <cstdlib>
#include <string>

#include "base/status.h"

namespace reckv::cli {
namespace {

namespace fs = std::filesystem;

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
  const auto deferred = Cleanup::DeferSignals();
  if (mkdtemp(name.data()) == nullptr) {
    return InvalidArgument("cannot create a folder in %s: %s; name a folder that you may write to",
                           parent.native(), ErrnoText(errno));
  }
  return TemporaryFolder(name);
}

TemporaryFolder::TemporaryFolder(const fs::path& path)
    : path_(path), remove_([path] { Remove(path); }) {}

}  // namespace reckv::cli
