#include "cli/overwrites.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <optional>

#include "base/config/folders.h"
#include "base/config/remote_url.h"
#include "base/quote.h"
#include "base/status.h"
#include "cli/files.h"

namespace reckv::cli {
namespace {

namespace fs = std::filesystem;

constexpr std::array kModelFiles = {"model.safetensors", "config.json", "golden.jsonl"};
constexpr std::array kSsdFiles = {"reckv.index", "reckv.data"};

// A file that does not exist yet is known by its folder and its name.
struct FileId {
  dev_t device = 0;
  ino_t inode = 0;
  mode_t type = 0;
  std::string new_name;

  bool holds_data() const { return S_ISREG(type) || S_ISBLK(type); }
  bool operator==(const FileId&) const = default;
};

std::optional<FileId> Identify(const std::string& path, int stream) {
  struct stat file {};
  if ((path == kStandardStream ? fstat(stream, &file) : stat(path.c_str(), &file)) == 0) {
    return FileId{file.st_dev, file.st_ino, file.st_mode & S_IFMT};
  }
  const fs::path folder = fs::path(path).parent_path() / ".";
  if (path.empty() || stat(folder.c_str(), &file) != 0) return std::nullopt;
  return FileId{file.st_dev, file.st_ino, S_IFREG, fs::path(path).filename()};
}

std::string Describe(const NamedPath& file) {
  return file.path == kStandardStream ? file.name : file.name + " " + Quote(file.path);
}

// Gives what a file of this name belongs to, or null.
const char* OwnerByName(const fs::path& path) {
  const auto is_among = [&](const auto& names) {
    return std::ranges::count(names, path.filename().native()) > 0;
  };
  std::error_code ignored;
  if (is_among(kSsdFiles)) return "an SSD cache";
  const bool of_model =
      path.extension() == ".safetensors" || path.filename() == "config.pbtxt" ||
      (is_among(kModelFiles) && fs::exists(path.parent_path() / kModelFiles.front(), ignored));
  return of_model ? "a model" : nullptr;
}

// Either a link or its target may be the one that has the name.
Status CheckName(const NamedPath& output) {
  const fs::path path = output.path == kStandardStream ? "/proc/self/fd/1" : output.path;
  std::error_code ignored;
  for (const fs::path& spelling : {path, fs::canonical(path, ignored)}) {
    if (const char* owner = OwnerByName(spelling)) {
      return InvalidArgument("%s would write %s, a file of %s; send the output to another file",
                             Describe(output), Quote(spelling.filename().native()), owner);
    }
  }
  return {};
}

// A server keeps the cache of each further shape of model in a subfolder.
void AddSsdFiles(const fs::path& top, std::vector<NamedPath>& files) {
  std::vector<fs::path> folders = {top};
  std::error_code error;
  for (fs::directory_iterator entry(top, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    folders.push_back(entry->path());
  }
  for (const fs::path& folder : folders) {
    for (const char* name : kSsdFiles) files.push_back({"the SSD cache's file", folder / name});
  }
}

}  // namespace

std::vector<NamedPath> FilesBehind(const std::string& model_dir, const ChosenOptions& chosen) {
  std::vector<NamedPath> files = {{"the config file", chosen.config_path}};
  for (const char* name : kModelFiles) {
    if (!model_dir.empty()) files.push_back({"the model's file", fs::path(model_dir) / name});
  }
  for (const std::string& folder : SplitFolders(chosen.options.ssd_cache_dir)) {
    AddSsdFiles(folder, files);
  }
  const Result<RemoteUrl> url = RemoteUrl::Parse(chosen.options.remote_url);
  if (const std::optional<TlsFiles> tls = url.ok() ? url->tls : std::nullopt) {
    for (const std::string& path : {tls->authorities, tls->certificate, tls->key}) {
      files.push_back({"remote_url's file", path});
    }
  }
  return files;
}

Status CheckOverwrites(std::span<const NamedPath> outputs, std::span<const NamedPath> inputs) {
  for (size_t i = 0; i < outputs.size(); ++i) {
    const NamedPath& output = outputs[i];
    const std::optional<FileId> file = Identify(output.path, STDOUT_FILENO);
    if (!file) continue;
    for (const NamedPath& input : inputs) {
      if (file->holds_data() && file == Identify(input.path, STDIN_FILENO)) {
        return InvalidArgument("%s would write over %s; send the output to another file",
                               Describe(output), Describe(input));
      }
    }
    for (const NamedPath& other : outputs.first(i)) {
      // Any number may go to /dev/null or to a terminal.
      if (!S_ISCHR(file->type) && file == Identify(other.path, STDOUT_FILENO)) {
        return InvalidArgument("%s and %s both write to one file; give each its own",
                               Describe(other), Describe(output));
      }
    }
    RECKV_RETURN_IF_ERROR(CheckName(output));
  }
  return {};
}

}  // namespace reckv::cli
