#include "cli/temporary_folder.h"

#include <cerrno>
#include <cstdlib>
#include <string>

#include "cli/wording.h"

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
    const std::string reason = std::generic_category().message(errno);
    return BadInput("cannot create a folder in " + parent.string() + ": " + reason +
                    "; name a folder that you may write to");
  }
  return TemporaryFolder(name);
}

TemporaryFolder::TemporaryFolder(const fs::path& path)
    : path_(path), remove_([path] { Remove(path); }) {}

}  // namespace reckv::cli
