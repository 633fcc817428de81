// The value of ssd_cache_dir.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "reckv/status.h"

namespace reckv {

// The folders that it names, without the spaces around them.
std::vector<std::string> SplitFolders(const std::string& text);

// Replaces ${NAME} with that variable, and a "~" that starts a folder with the home folder. Refuses
// a URL, and a variable that is not set.
Result<std::string> ExpandFolders(std::string_view text);

}  // namespace reckv
