// What the model repositories hold at one moment.
#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "reckv/status.h"
#include "serving/server/repository/version_policy.h"

namespace reckv::serving {

inline constexpr const char* kPolicyFile = "config.pbtxt";

// Compares two versions, which are numbers of any length without leading zeros.
inline bool IsNewer(const std::string& version, const std::string& other) {
  return version.size() != other.size() ? version.size() > other.size() : version > other;
}

struct VersionFolder {
  // Looks at the files in `path` now.
  static VersionFolder At(std::string version, std::filesystem::path path);
  // Fails if it has none of a model's files, or one that is no file, and says what it has instead.
  Status CheckIsOurs() const;

  std::string version;
  std::filesystem::path path;
  std::string stamp;  // It changes whenever the model's files do.

  bool operator==(const VersionFolder&) const = default;
};

// Something that is not served, and why.
struct Skipped {
  std::string version;  // Or any other folder's name. It is empty if this is about a whole model.
  std::string reason;
  bool by_policy = false;  // Nothing is wrong with it.

  bool operator==(const Skipped&) const = default;
};

struct ModelFolder {
  std::vector<VersionFolder> versions = {};  // Newest first.
  // It is an error if there is no telling which versions are meant: the policy or the folder cannot
  // be read, or two repositories have the model.
  Result<VersionPolicy> policy = VersionPolicy();
  std::string policy_stamp = {};  // It changes whenever the policy's file does.
  std::vector<Skipped> strays = {};
};

struct Listing {
  std::map<std::string, ModelFolder> models = {};
  std::map<std::string, Status> unreadable = {};  // Repositories, by their paths.
};

Listing ListRepositories(std::span<const std::string> roots);

}  // namespace reckv::serving
