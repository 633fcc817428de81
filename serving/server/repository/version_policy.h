// Which versions of a model to serve, as `version_policy` in Triton's config.pbtxt says.
#pragma once

#include <cstddef>
#include <set>
#include <string>
#include <string_view>

#include "reckv/status.h"

namespace reckv::serving {

// It chooses the `most` highest versions that it allows, and that load.
struct VersionPolicy {
  bool Allows(const std::string& version) const { return only.empty() || only.contains(version); }

  size_t most = 1;
  std::set<std::string> only = {};  // If it is empty, every version is allowed.
};

// Takes any bytes, as the text of a config.pbtxt. Of the other fields it checks only enough to be
// sure that no policy hides in them.
Result<VersionPolicy> ParseVersionPolicy(std::string_view config);

}  // namespace reckv::serving
