#include "serving/server/repository/listing.h"

#include <algorithm>
#include <array>
#include <set>

#include "absl/strings/ascii.h"
#include "base/change_stamp.h"
#include "base/quote.h"
#include "base/status.h"
#include "base/text_file.h"
#include "base/units.h"

namespace reckv::serving {
namespace {

namespace fs = std::filesystem;

constexpr std::array kModelFiles = {"config.json", "model.safetensors"};

// Leaves out the names that start with a dot.
Result<std::set<std::string>> NamesIn(const fs::path& folder) {
  std::set<std::string> names;
  std::error_code error;
  for (fs::directory_iterator child(folder, error), end; child != end; child.increment(error)) {
    if (std::string name = child->path().filename(); !name.starts_with('.'))
      names.insert(std::move(name));
  }
  if (!error) return names;
  return InvalidArgument("cannot list %s: %s", folder.string(), error.message());
}

// A link that leads nowhere is no file: it may be meant for a folder.
bool IsFile(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

// Opening a pipe would stop the watch for good.
Status CheckIsNoPipe(const fs::path& path) {
  std::error_code ignored;
  if (!fs::is_other(path, ignored)) return {};
  return InvalidArgument("%s is a pipe, a socket or a device; make it a file", path.string());
}

bool IsVersion(const std::string& name) {
  return std::ranges::all_of(name, absl::ascii_isdigit) && (name == "0" || name.front() != '0');
}

Result<VersionPolicy> ReadPolicy(const fs::path& path) {
  RECKV_RETURN_IF_ERROR(CheckIsNoPipe(path));
  RECKV_ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path, 4 * kMiB));
  Result<VersionPolicy> policy = ParseVersionPolicy(text);
  return policy.ok() ? policy : policy.status().At(path.string());
}

Skipped MisplacedPolicy(const fs::path& path, const fs::path& model) {
  return {"", Formatted("%s is not read; put any version_policy in %s", path.string(),
                        (model / kPolicyFile).string())};
}

ModelFolder ListModel(const fs::path& folder) {
  const Result<std::set<std::string>> names = NamesIn(folder);
  if (!names.ok())
    return {.policy = InvalidArgument("%s; make it a folder", names.status().message())};
  ModelFolder model;
  const bool has_policy = names->contains(kPolicyFile);
  if (has_policy) model.policy = ReadPolicy(folder / kPolicyFile);
  // It is taken after the reading, so a file that changed meanwhile does not look settled.
  model.policy_stamp = ChangeStamp(folder / kPolicyFile);
  for (const std::string& name : *names) {
    const fs::path path = folder / name;
    if (IsVersion(name)) {
      model.versions.push_back(VersionFolder::At(name, path));
      if (!has_policy && IsFile(path / kPolicyFile))
        model.strays.push_back(MisplacedPolicy(path / kPolicyFile, folder));
    } else if (name != kPolicyFile && !IsFile(path)) {
      model.strays.push_back({name, Formatted("%s is no version; name it with a number that has no "
                                              "leading zero, or hide it with a leading dot",
                                              path.string())});
    } else if (!has_policy && absl::AsciiStrToLower(name).find(".pb") != std::string::npos) {
      model.strays.push_back(MisplacedPolicy(path, folder));
    }
  }
  std::ranges::sort(model.versions, IsNewer, &VersionFolder::version);
  if (model.versions.empty()) {
    model.strays.push_back({"", Formatted("%s has no version; put a model's files in %s",
                                          folder.string(), (folder / "1/").string())});
  }
  return model;
}

}  // namespace

VersionFolder VersionFolder::At(std::string version, fs::path path) {
  VersionFolder folder = {std::move(version), std::move(path), ""};
  for (const char* name : kModelFiles) folder.stamp += ChangeStamp(folder.path / name);
  return folder;
}

Status VersionFolder::CheckIsOurs() const {
  for (const char* name : kModelFiles) RECKV_RETURN_IF_ERROR(CheckIsNoPipe(path / name));
  const Result<std::set<std::string>> names = NamesIn(path);
  if (!names.ok() || names->empty() ||
      std::ranges::any_of(kModelFiles, [&](const char* name) { return names->contains(name); })) {
    return {};
  }
  return InvalidArgument(
      "%s has %s, and neither config.json nor model.safetensors; export the model for RecKV, or "
      "leave it to the backend that it is for",
      path.string(), Quote(*names->begin()));
}

Listing ListRepositories(std::span<const std::string> roots) {
  Listing listing;
  std::map<std::string, fs::path> first_places;
  std::set<fs::path> listed;  // One repository may have been given twice.
  for (const std::string& root : roots) {
    if (std::error_code error; !listed.insert(fs::canonical(root, error)).second && !error)
      continue;
    const Result<std::set<std::string>> names = NamesIn(root);
    if (!names.ok()) {
      listing.unreadable[root] = InvalidArgument("%s; name a folder that has NAME/VERSION/ in it",
                                                 names.status().message());
      continue;
    }
    for (const std::string& name : *names) {
      const fs::path path = fs::path(root) / name;
      if (IsFile(path)) continue;
      const auto [first, is_first] = first_places.emplace(name, path);
      ModelFolder& model = listing.models[name];
      if (is_first) {
        model = ListModel(path);
      } else {
        std::ranges::move(ListModel(path).versions, std::back_inserter(model.versions));
        model.policy =
            InvalidArgument("it is in two repositories, as %s and %s; remove or rename one",
                            first->second.string(), path.string());
      }
    }
  }
  return listing;
}

}  // namespace reckv::serving
